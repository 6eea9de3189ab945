"""The examples, the code and links of the reference pages, and a short run of the soak."""

import re

import pytest
from launching import LOOPBACK, ROOT, snippets


def example(name):
    return (ROOT / "examples" / name).read_text()


def test_the_demo_learns_and_shows_its_stats(run):
    output = run(example("digits.py"), quiet=False)
    assert float(re.search(r"Held-out accuracy: (.*)%", output)[1]) > 95 and "workers busy" in output


@pytest.mark.slow
def test_the_changed_import_changes_no_loss(run):
    source = example("torch_jpeg.py")
    ours = run(source)
    losses = [float(line.split()[-1]) for line in ours.splitlines()]
    assert losses[-1] < losses[0] / 2
    stock, changes = re.subn("from loaderpool.torch import", "from torch.utils.data import", source)
    assert changes == 1 and run(stock) == ours


def test_a_killed_run_resumes_to_the_same_weights(run):
    assert "resuming in epoch 1, after step 37" in run(example("resume.py"))


@pytest.mark.parametrize("page", ["docs/api.md", "docs/repeatability.md", "docs/workers.md"])
def test_the_code_in_the_docs_runs(page, run):
    assert run("\n".join(snippets(page)))


def test_links_in_the_docs_lead_somewhere():
    for page in *ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            text = linked.read_text() if anchor else ""
            anchors = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
            ]
            assert not anchor or anchor in anchors, (page, target, anchor)


@pytest.mark.slow
def test_a_short_soak(run):
    assert "no fault" in run((ROOT / "bench" / "soak.py").read_text(), "--iterators", 200)


@pytest.mark.slow
def test_a_language_model_goes_on_with_another_number_of_ranks(run):
    output = run(example("language_model.py"), env=LOOPBACK)
    assert "killed in step 17\nstep 20 on 3 ranks" in output and "all 480 rows, each once" in output
    losses = [float(loss) for loss in re.findall(r"loss (.*)", output)]
    assert losses[-1] < losses[0] / 2
