import ast
import graphlib
import importlib
import inspect
import re
import shutil
import subprocess
import sys

from launching import ROOT

import loaderpool
import loaderpool.ray
import loaderpool.torch

COMPILED = (ROOT / "csrc/compiled.txt").read_text().split()
# From the bottom up. Each may import those before it.
LAYERS = ["_native", "_errors", "_compat", "_options", "_objects", "_random", "_changes", "_marks", "_protocol"]
LAYERS += ["_datasets"]
SHARED = set(LAYERS)
ARROWS = {package: set(LAYERS[:number]) for number, package in enumerate(LAYERS)} | {
    "_batch": SHARED,
    "_order": SHARED,
    "_tables": {"_batch", *SHARED},
    "_worker": {"_tables", "_batch", *SHARED},
    "_pools": {"_worker", "_batch", *SHARED},
    "_pipeline": {"_pools", "_worker", "_batch", "_order", *SHARED},
    "ray": {"_pools", "_worker", "_batch", *SHARED},
    "_startup": set(),
}
ARROWS["face"] = {"_pipeline", *ARROWS["_pipeline"]}  # the other modules at the top
ARROWS["torch"] = {"face", *ARROWS["face"]}


def modules():
    """Each one's package, name, syntax tree, and all that it imports, by full name."""
    for path in (ROOT / "loaderpool").rglob("*.py"):
        *folder, name = path.relative_to(ROOT).with_suffix("").parts
        tree, names = ast.parse(path.read_text()), set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = ".".join([*folder[: len(folder) * node.level], *filter(None, [node.module])])
                names |= {f"{base}.{alias.name}" for alias in node.names}
        package = folder[1] if folder[1:] else name if name in LAYERS else "face"
        yield package, ".".join([*folder, name]), tree, names


def test_imports_follow_the_arrows_and_use_only_a_packages_interface():
    for package, module, _, names in modules():
        for _, other, *rest in (name.split(".") for name in names if name.startswith("loaderpool.")):
            if (module, other) == ("loaderpool._base", "torch"):  # once the program has imported torch itself
                continue
            other = other if other in ARROWS else "face"
            assert other in {package, *ARROWS[package]}, (module, other)
            assert other in (package, "face", "_native") or len(rest) == 1, (module, other, rest)


def test_no_modules_import_each_other():
    everything = {module: names for _, module, _, names in modules()}
    graph = {
        module: {other for other in everything for name in names if f"{name}.".startswith(f"{other}.")}
        for module, names in everything.items()
    }
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_private_names_and_fork_hooks_each_have_one_place():
    foreign = sys.stdlib_module_names | {"torch"}
    for _, module, tree, names in modules():
        dotted = {
            ast.unparse(node)
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and "(" not in ast.unparse(node)
        }
        imported = {name.split(".")[0] for name in names} & foreign
        private = {
            name
            for name in names | dotted
            if name.split(".")[0] in imported and re.match(r"([\w.]*\.)?_[a-zA-Z]", name)
        }
        assert private <= {"os._exit", "sys._getframe"} or module.endswith(("._private", ".cpython")), (module, private)
        assert "os.register_at_fork" not in dotted or module == "loaderpool._pipeline.forks"


def compiled_classes():
    """Of the extensions, and of the Python files that are compiled."""
    extensions = [f"loaderpool/_native/{path.stem}" for path in ROOT.glob("csrc/loaderpool/_native/*.pyx")]
    for path in *extensions, *COMPILED:
        module = importlib.import_module(path.removesuffix(".py").replace("/", "."))
        assert module.__file__.endswith(".so")
        yield from (each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__)


def test_no_class_is_half_python_and_half_cython():
    classes = [each for each in compiled_classes() if isinstance(each, type)]
    assert {"Pipeline", "IndexedFetcher", "Poller"} <= {kind.__name__ for kind in classes}
    for kind in classes:
        fields = [name for name, member in vars(kind).items() if inspect.isgetsetdescriptor(member)]
        assert not [name for name in fields if re.match("_[a-z]", name)], kind
        if kind.__module__.startswith("loaderpool._native."):
            assert not [name for name in vars(kind) if re.match("_[a-z]", name)], kind
            outside = {each.__module__ for each in kind.__subclasses__() if "._native." not in each.__module__}
            assert not [module for module in outside if module.startswith("loaderpool.")], kind


def test_a_compiled_file_that_was_edited_is_not_ignored(tmp_path):
    shutil.copytree(ROOT / "loaderpool", tmp_path / "loaderpool", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (tmp_path / each for each in COMPILED):
        path.write_text((text := path.read_text()) + "\n")
        result = subprocess.run(
            [sys.executable, "-c", "import loaderpool"], cwd=tmp_path, capture_output=True, text=True
        )
        assert f"{path.relative_to(tmp_path)} has changed since it was compiled" in result.stderr
        path.write_text(text)


def test_the_pipeline_never_asks_what_it_has():
    classes = "(Feed|Keyed|Stock|Stream|Sampler|Inline|Process|Ray)(Source|Randomness|Seeds|Pool)"
    concrete = rf"\b{classes}\b|\.(kind|mode|role)\b [=!i]"
    for path in (ROOT / "loaderpool/_pipeline").glob("*.py"):
        assert not re.search(concrete, path.read_text()), path


def test_the_core_imports_only_numpy(run):
    for package, module, _, names in modules():
        foreign = {name.split(".")[0] for name in names} - sys.stdlib_module_names
        assert package == "torch" or foreign <= {"loaderpool", "numpy", "cloudpickle", "typing_extensions", package}, (
            module
        )
    run("""
        import sys, loaderpool
        loader = loaderpool.Loader(range(9), 2, True, num_workers=2, pin_memory=True)
        assert len(list(loader)) == 5 and loader.state_dict() and str(loader.stats())
        assert not {"torch", "ray", "typing_extensions"} & set(sys.modules)
    """)


def test_nothing_else_is_public():
    for package in loaderpool, loaderpool.torch, loaderpool.ray:
        assert {name for name in vars(package) if not name.startswith("_")} - {"torch", "ray"} == set(package.__all__)
    methods = {"close", "last_batch", "load_state_dict", "position", "replay", "set_epoch", "state_dict", "stats"}
    assert {name for name in dir(loaderpool.Loader) if not name.startswith("_")} == methods
    for loader in loaderpool.Loader([1]), loaderpool.torch.DataLoader([1]):
        assert {name for name in dir(iter(loader)) if not name.startswith("_")} == set()


def test_the_stubs_match_the_extensions(tmp_path):
    # The stubs import nothing of torch's, and stubtest has no cache: it would read all of torch each time.
    (settings := tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-loaderpool.torch.*,torch.*,cloudpickle.*]\n"
        "follow_imports = skip\nignore_missing_imports = True\n"
    )
    command = [sys.executable, "-m", "mypy.stubtest", "--concise", "--ignore-disjoint-bases", "loaderpool._native"]
    allowed = ["--allowlist", ROOT / "tests/project/stub_allowlist.txt", "--ignore-unused-allowlist"]
    result = subprocess.run(
        [*command, *allowed, "--mypy-config-file", settings], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
