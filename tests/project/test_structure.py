import ast
import graphlib
import subprocess
import sys

from launching import ROOT

import loaderpool
import loaderpool.torch

# Each module may import only from its own layer and those before it.
LAYERS = [
    "_native _errors _checks _weak _order _protocol _messages _scheduler _stats _state _samplers _calendar _options",
    "_bridge _info _random _tree _plain _stateful _draws _feed",
    "_codec _collate _collator _remote _reply _threads _fetch _fetch_map _fetch_stream _shared_list",
    "_arena _slabs _handover _process _shutdown _worker _worker_life",
    "_pool _inline _pinning",
    "_plan _sources _sampler_source _progress _faults _epoch",
    "_engine _iterator _base _loader",
    "torch __init__",
]


def imports():
    for path in (ROOT / "loaderpool").rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        yield path.relative_to(ROOT / "loaderpool").parts[0].removesuffix(".py"), names


def test_imports_flow_one_way():
    layer = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    graph = {}
    for module, names in imports():
        ours = {name.split(".")[1] for name in names if name.startswith("loaderpool.")} - {module}
        assert all(layer[other] <= layer[module] for other in ours), module
        graph.setdefault(module, set()).update(ours)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(layer)


def test_the_core_imports_only_numpy(run):
    for module, names in imports():
        foreign = {name.split(".")[0] for name in names} - sys.stdlib_module_names
        assert module == "torch" or foreign <= {"loaderpool", "numpy", "typing_extensions"}, module
    run("""
        import sys, loaderpool
        loader = loaderpool.Loader(range(9), 2, True, num_workers=2, pin_memory=True)
        assert len(list(loader)) == 5 and loader.state_dict() and str(loader.stats())
        assert not {"torch", "typing_extensions"} & set(sys.modules)
    """)


def test_nothing_else_is_public():
    for package in loaderpool, loaderpool.torch:
        assert {name for name in vars(package) if not name.startswith("_")} - {"torch"} == set(package.__all__)
    methods = {"close", "load_state_dict", "set_epoch", "state_dict", "stats"}
    assert {name for name in dir(loaderpool.Loader) if not name.startswith("_")} == methods
    for loader in loaderpool.Loader([1]), loaderpool.torch.DataLoader([1]):
        assert {name for name in dir(iter(loader)) if not name.startswith("_")} == set()


def test_the_stubs_match_the_extensions():
    command = [sys.executable, "-m", "mypy.stubtest", "--concise", "--ignore-disjoint-bases", "loaderpool._native"]
    allowed = ["--allowlist", ROOT / "tests/project/stub_allowlist.txt", "--ignore-unused-allowlist"]
    result = subprocess.run(
        [*command, *allowed, "--mypy-config-file", "pyproject.toml"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
