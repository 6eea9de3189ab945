"""Runs each recipe of the guide and the README, and checks what the text claims for it."""

import itertools
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import LOOPBACK, ROOT, snippets, torchrun
from PIL import Image
from support import At, Made, assert_same, flat, kilobytes
from torchvision import transforms
from torchvision.datasets import ImageFolder

import loaderpool
from loaderpool.torch import DataLoader

GUIDE = "docs/guide.md"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(heading, *changes, block=0):
    """Its code after the guide's imports, with each (old, new) replaced."""
    code = snippets(GUIDE, heading)[block]
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    return snippets(GUIDE)[0] + code


def follow(code, **names):
    exec(code, names)
    return names


def shown(heading):
    """The outputs that a section of the README prints."""
    section = (ROOT / "README.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```text\n(.*?)\n```", section, re.S)


def without_figures(text):
    return re.sub(r"\d[\d.,e+-]*", "0", text)


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def photos(tmp_path):
    paths = [tmp_path / f"photos/{number % 2}/{number}.jpg" for number in range(96)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(48, 64, 3), dtype=np.uint8)).save(path)
    return paths


def test_the_readmes_loop_trains_as_with_torch_and_has_such_stats(photos):
    def train(code):
        torch.manual_seed(0)
        steps = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
        optimizer, criterion = torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss()
        return follow(code, dataset=ImageFolder("photos", steps), model=model, optimizer=optimizer, criterion=criterion)

    code = snippets("README.md")[0]
    ours, theirs = train(code), train(code.replace("from loaderpool.torch import", "from torch.utils.data import"))
    assert type(ours["loader"]) is not type(theirs["loader"])
    assert_same(ours["model"].state_dict(), theirs["model"].state_dict())
    *table, advice = shown("It says what happened")[1].splitlines()
    assert without_figures(str(ours["loader"].stats())).splitlines()[:-1] == list(map(without_figures, table))
    assert str(loaderpool.Stats(1, 1, 1, 1, (1,), (), 0, (), 0)).endswith(advice)


def test_the_readmes_error_is_the_real_one():
    dataset = Made(2000, At(1417, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(loaderpool.WorkerDiedError) as caught:
        list(DataLoader(dataset, 32, num_workers=2, multiprocessing_context="fork"))
    message = f"loaderpool.WorkerDiedError: {caught.value}".replace(str(caught.value.pid), "5067")
    assert message == shown("It says what happened")[0]


def test_the_readmes_resume_goes_on_with_the_next_batch():
    def train_step(batch):
        if len(batches) == 3:
            raise InterruptedError
        batches.append(batch)

    batches, dataset = [], Made(256, lambda index: torch.rand(4) + index)
    save, load = snippets("README.md", "It resumes exactly")
    with pytest.raises(InterruptedError):
        follow(save, DataLoader=DataLoader, torch=torch, dataset=dataset, train_step=train_step)
    resumed = follow(load, torch=torch, loader=DataLoader(dataset, 32, True, num_workers=1, seed=0))["loader"]
    assert_same(batches + list(resumed), list(DataLoader(dataset, 32, True, seed=0)))


def test_resume_after_pre_emption(run):
    source = """
        import multiprocessing, os, signal, sys, torch, torch._dynamo  # which each optimizer would import anew
        from support import Made, assert_same

        def train(code, die_at):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
            optimizer, steps = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []

            def train_step(batch):
                if len(steps) == die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                steps.append(optimizer.step())

            dataset = Made(128, lambda index: torch.rand(4) + index / 128)
            exec(code, dict(dataset=dataset, model=model, optimizer=optimizer, train_step=train_step))

        def attempt(workers, die_at=None):
            code = sys.argv[1].replace("num_workers=4", f"num_workers={workers}")
            process = multiprocessing.Process(target=train, args=(code, die_at))
            process.start()
            process.join()
            return process.exitcode

        multiprocessing.set_start_method("fork")
        assert attempt(4) == 0
        os.rename("last.pt", "unbroken.pt")
        # Killed in mid-epoch, and then after an epoch's last batch.
        assert [attempt(4, die_at=5), attempt(1, die_at=3), attempt(2)] == [-9, -9, 0]
        assert_same(torch.load("last.pt")["model"], torch.load("unbroken.pt")["model"])
    """
    run(source, recipe("Resume after pre-emption"))


def test_show_progress(capsys, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    before, loader, seen = DataLoader(range(40), 2, seed=0), DataLoader(range(40), 4, seed=0), []
    before.set_epoch(1)
    list(itertools.islice(before, 14))
    loader.load_state_dict(before.state_dict())
    follow(recipe("Show progress"), loader=loader, train_step=seen.append)
    counts = re.findall(r" (\d+)/10 ", capsys.readouterr().err)
    assert counts[0] == "7" and counts.count("10") >= 2 and flat(seen) == [*range(28, 40), *range(40)]


@pytest.mark.slow
def test_train_with_model_parallelism(run):
    source = """
        import sys, torch, torch.distributed as dist
        from launching import end_rank
        from support import Made, flat

        for replicas in 1, 2:
            dataset = Made(128, lambda index: index + torch.rand(()).double() / 2)
            exec(sys.argv[1], names := dict(dataset=dataset, replicas=replicas, gpus_per_model=2 // replicas))
            dist.all_gather_object(ranks := [None, None], flat(names["loader"]))
            assert (ranks[0] == ranks[1]) == (replicas == 1)
            assert sorted(map(int, sum(ranks[:replicas], []))) == list(range(128))
        print("done")
        end_rank()
    """
    code = recipe("Train with model parallelism", ('"cuda"', '"cpu"'))
    assert run(source, code, launcher=torchrun(), env=LOOPBACK, quiet=False).count("done") == 2


def test_a_language_model_has_the_same_loss_on_packed_rows_as_on_their_documents(run):
    source = """
        import sys, datasets, numpy as np, torch, transformers
        from loaderpool import Mix, Pack
        from loaderpool.torch import DataLoader

        def tokenizer(texts):
            return {"input_ids": [list(text.encode()) for text in texts]}

        tokenizer.eos_token_id, rng = 1, np.random.default_rng(0)
        texts = [["".join(rng.choice(list("abcdefg"), size)) for size in rng.integers(0, 30, 12)] for _ in range(2)]
        web, code = (datasets.Dataset.from_dict({"text": each, "id": range(12)}) for each in texts)
        documents = [torch.tensor([[*text.encode(), 1]]) for text in texts[0] + texts[1] if text]
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        sizes = dict(vocab_size=128, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.5))
        separate = sum(model(each, labels=each).loss * (each.numel() - 1) for each in documents)
        separate /= sum(each.numel() - 1 for each in documents)

        def packed(recipe):
            losses = []
            exec(recipe, dict(tokenizer=tokenizer, web=web, code=code, model=model, train_step=losses.append))
            (loss,) = losses
            return loss

        for attention in "sdpa", "eager":
            model.set_attn_implementation(attention)
            assert torch.isclose(packed(sys.argv[1]), separate, rtol=1e-5)
        for needed in 'batch["labels"][batch["position_ids"] == 0] = -100', "use_cache=False":
            assert not torch.isclose(packed(sys.argv[1].replace(needed, "")), separate, rtol=1e-3)

        web_tokens = code_tokens = [[2] * 3000]
        exec(sys.argv[2])
        assert next(iter(loader))["input_ids"].shape == (16, 2048)
    """
    # One batch that has every row once.
    code = recipe(
        "Train a language model",
        (
            "[loaderpool.Pack(table, 2048) for table in tables]",
            "p := [loaderpool.Pack(t, 64, split=False) for t in tables]",
        ),
        ("[0.7, 0.3], size=1_000_000", "list(map(len, p)), size=sum(map(len, p))"),
    )
    env = {"RANK": "0", "WORLD_SIZE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run(source, code, *snippets("README.md", "It mixes and packs text"), env=env, quiet=False)


def test_train_with_ddp(run):
    source = """
        import sys, torch, torch.distributed as dist
        from launching import end_rank
        from loaderpool.torch import DataLoader
        from support import Made

        seen, names = [], {}
        names.update(dataset=Made(131), train_step=lambda batch: seen.append(batch.tolist()))
        exec(sys.argv[1], names)
        dist.all_gather_object(ranks := [None, None], seen)
        assert len(ranks[0]) == len(ranks[1]) == 9
        epochs = [sum(ranks[0][at : at + 3] + ranks[1][at : at + 3], []) for at in (0, 3, 6)]
        assert all(sorted(epoch) == list(range(131)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3

        first = next(iter(names["loader"])).tolist()
        dist.all_gather_object(ranks, (first, names["loader"].state_dict()))
        alone = DataLoader(Made(131), 32, True, seed=0, shard=(0, 1))
        alone.load_state_dict(ranks[0][1])
        assert sorted(ranks[0][0] + ranks[1][0] + torch.cat(list(alone)).tolist()) == list(range(131))
        print("done")
        end_rank()
    """
    assert run(source, recipe("Train with DDP"), launcher=torchrun(), env=LOOPBACK, quiet=False).count("done") == 2


def fail():
    raise OSError("truncated file")


def test_survive_bad_samples(capsys, caplog):
    make = At(5, fail, make=At(40, lambda: os._exit(1), make=At(70, lambda: time.sleep(60))))
    batches = []
    with caplog.at_level(logging.WARNING, "loaderpool"):
        code = recipe("Survive bad samples", ("timeout=60", "timeout=2"))
        loader = follow(code, dataset=Made(128, make), train_step=batches.append)["loader"]
    assert flat(batches) == [index for index in range(128) if index not in (5, 40, 70)]
    assert capsys.readouterr().out == "left out: (5, 40, 70)\n" and loader.stats().restarts == 4
    assert caplog.text.count("Skipped sample") == 3 and caplog.text.count("Replacing the worker") == 4


def test_debug_a_batch():
    def train_step(batch):
        batches.append(batch)
        return batch.log().sum()

    batches, dataset = [], Made(256, lambda index: torch.rand(2) - int(index == 77))
    names = follow(recipe("Debug a batch"), dataset=dataset, train_step=train_step)
    assert 77 in names["info"].indices
    assert_same(names["again"], batches[-1])
    later_run = DataLoader(dataset, 32, True, seed=0)
    assert_same(later_run.replay(names["info"].epoch, names["info"].number), batches[-1])


def test_read_from_slow_storage():
    together = threading.Barrier(16)

    def download(key):
        together.wait(30)
        return np.arange(1000) + key

    threaded = follow(recipe("Read from slow storage"), keys=range(128), download=download)
    code = recipe("Read from slow storage", ("threads_per_worker=16", "threads_per_worker=1"))
    plain = follow(code, keys=range(128), download=lambda key: np.arange(1000) + key)
    assert_same(list(threaded["loader"]), list(plain["loader"]))


def test_keep_a_big_dataset_in_memory():
    def growth(*changes):
        """Of a worker's private memory over an epoch, in kB."""
        loader = follow(recipe("Keep a big dataset in memory", *changes))["loader"]
        assert loader.dataset[7] == "7".ljust(400)
        loader.collate_fn = lambda _: kilobytes("Private_Dirty", file="smaps_rollup")
        sizes = list(loader)[::2]
        return sizes[-1] - sizes[2]

    write_lines("captions.jsonl", ({"caption": str(number).ljust(400)} for number in range(40_000)))
    assert growth() < growth(("loaderpool.SharedList", "list")) / 4


def test_load_images(photos):
    ours = follow(recipe("Load images"), paths=photos)
    theirs = torch.utils.data.DataLoader(ours["Photos"](), 32, True, num_workers=4)

    def epoch(loader):
        torch.manual_seed(0)
        return torch.cat(list(loader))

    assert torch.equal(epoch(ours["loader"]), epoch(theirs))
    assert ours["loader"].stats().shortcut == "torchvision's steps are fused"


def test_load_tables():
    import pandas  # here, or its libraries would be in every test's forks

    frame = pandas.DataFrame({"age": range(5000), "income": 0.5, "label": range(5000)})
    own = follow(recipe("Load tables"), frame=frame)["loader"]
    assert sorted(flat(labels for _, labels in own)) == list(range(5000)) and own.stats().shortcut
    batches = []
    names = follow(recipe("Load tables", block=1), frame=frame, train_step=lambda *batch: batches.append(batch))
    features, labels = map(torch.cat, zip(*batches))
    assert features.dtype == torch.float32 and features[:, 0].tolist() == labels.tolist()
    assert sorted(labels.tolist()) == list(range(5000)) and names["loader"].stats().shortcut

    part = torch.utils.data.random_split(names["table"], [0.5, 0.5])[0]
    for collate_fn in None, list:
        list(loader := DataLoader(part, 4096, collate_fn=collate_fn))
        assert (loader.stats().shortcut is None) == (collate_fn is list)


def test_load_a_stream_in_parts():
    paths = [f"{part}.jsonl" for part in range(4)]
    for part, path in enumerate(paths):
        write_lines(path, range(50 * part, 50 * part + 50))
    loader, resumed = (follow(recipe("Load a stream"), paths=paths)["loader"] for _ in range(2))
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    resumed.load_state_dict(loader.state_dict())
    rest = flat(batches)
    assert sorted(flat(first) + rest) == list(range(200)) and flat(resumed) == rest


def test_load_a_stream_that_cant_be_split():
    write_lines("events.jsonl", range(200))
    assert flat(follow(recipe("Load a stream", block=1))["loader"]) == list(range(200))


def test_do_without_torch(run):
    (code,) = snippets(GUIDE, "Do without torch")
    before = "import sys, loaderpool\ntrain_step = lambda *batch: print(*(type(part).__name__ for part in batch))\n"
    printed = run("", launcher=(sys.executable, "-c", f"{before}{code}assert 'torch' not in sys.modules"))
    assert printed == "ndarray ndarray\n" * 16


def test_work_in_a_notebook(run):
    """Like a notebook's, the main module of `python -c` has no file that a worker could import."""
    (code,) = snippets(GUIDE, "Work in a notebook")
    printed = run("", launcher=(sys.executable, "-c", f"import loaderpool\n{code}"))
    assert printed.splitlines() == re.findall(r"# (\[.*\])", code)


def test_every_recipe_is_run():
    headings = re.findall(r"^## (.*)\n(?:(?!## ).*\n)*?```python", (ROOT / GUIDE).read_text(), re.M)
    assert headings and [name for name in headings if f'"{name}"' not in Path(__file__).read_text()] == []
