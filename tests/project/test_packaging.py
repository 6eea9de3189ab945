import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from launching import ROOT

import loaderpool

pytestmark = pytest.mark.timeout(600)

MAIN_JOB = """
import importlib.metadata, importlib.util, numpy, loaderpool
assert "site-packages" in loaderpool.__file__ and not importlib.util.find_spec("torch")
assert importlib.metadata.version("loaderpool") == loaderpool.__version__
rows = numpy.arange(400_000).reshape(40, -1)
assert (numpy.concatenate(list(loaderpool.Loader(rows, 4, num_workers=2))) == rows).all()
"""


def call(*command, cwd, **options):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def clone(tmp_path):
    """The working tree, as it would be cloned once it is committed."""
    tree = shutil.copytree(ROOT, tmp_path / "tree", ignore=shutil.ignore_patterns(".git", ".venv*", "build"))
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Copy"], ["clone", ".", tmp_path / "clone"]:
        call(*git, *arguments, cwd=tree)
    return tmp_path / "clone"


@pytest.mark.slow
def test_the_wheel_installs_without_a_compiler_and_works(clone, tmp_path):
    call("make", "wheel", f"PYTHON={sys.executable}", cwd=clone)
    (sdist,), (wheel,) = clone.glob("dist/*.tar.gz"), clone.glob("dist/*.whl")
    assert wheel.name.startswith(f"loaderpool-{loaderpool.__version__}-") and "manylinux" in wheel.name
    with tarfile.open(sdist) as sources, zipfile.ZipFile(wheel) as files:
        assert not [name for name in sources.getnames() if "/_native/" in name and name.endswith(".c")]
        assert {"loaderpool/py.typed", "loaderpool/_native/stack.pyi"} <= set(files.namelist())
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    bare = {**os.environ, "PATH": str(tmp_path / "venv/bin"), "CC": "no-compiler", "PYTHONPATH": ""}
    call("python", "-m", "pip", "install", "--only-binary=:all:", wheel, cwd=tmp_path, env=bare)
    call("python", "-c", MAIN_JOB, cwd=tmp_path, env=bare)


@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.sweep(2)
def test_other_systems_get_torchs_loader_and_clear_errors(system, clone, tmp_path, run):
    build = f"""if True:
        import sys, sysconfig, setuptools.build_meta, setuptools.command.bdist_wheel, setuptools.command.build_ext
        sysconfig.get_config_vars()
        sys.platform = {system!r}
        setuptools.build_meta.build_wheel("dist")
    """
    (tools := tmp_path / "tools").mkdir()  # setuptools alone: no Cython, no NumPy, and no plug-in of another package
    packages = Path(sysconfig.get_path("purelib"))
    for path in [*packages.glob("setuptools"), *packages.glob("setuptools-*"), packages / "_distutils_hack"]:
        (tools / path.name).symlink_to(path)
    call(
        sys.executable, "-S", "-c", build, cwd=clone, env={**os.environ, "CC": "no-compiler", "PYTHONPATH": str(tools)}
    )
    (wheel,) = clone.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as files:
        assert not wheel.name.endswith("any.whl") and not [name for name in files.namelist() if name.endswith(".so")]
        files.extractall(tmp_path)
    source = """
        import inspect, pickle, runpy, sys, warnings, pytest, torch
        system, sys.platform = sys.platform, sys.argv[1]
        import loaderpool, loaderpool.torch
        from loaderpool.torch import DataLoader
        assert loaderpool.__file__.startswith(sys.path[0])
        assert {name for name in sys.modules if name.startswith("loaderpool._")} == {"loaderpool._fallback"}

        for option in {"seed": 0}, {"device": "cpu"}, {"not_yet_invented": 1}, {"num_workers": "auto"}:
            with pytest.raises(NotImplementedError, match=f"{min(option)}.* only on Linux.* {sys.platform}"):
                DataLoader(range(4), **option)
        for package in loaderpool, loaderpool.torch:
            for name in set(package.__all__) - {"DataLoader", "WorkerDiedError", "WorkerTimeoutError"}:
                with pytest.raises(NotImplementedError, match=f"{package.__name__}.{name} works only on Linux"):
                    getattr(package, name)(range(4))
        assert issubclass(loaderpool.WorkerDiedError, RuntimeError) and loaderpool.Loader[int]
        with pytest.raises(SystemExit, match="python -m loaderpool works only on Linux"):
            runpy.run_module("loaderpool", run_name="__main__")

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = DataLoader(range(9), 2, True, num_workers=2, seed=None)
            DataLoader[int](range(9))
        (warning,) = caught
        assert f"On {sys.platform}" in str(warning.message) and warning.filename == __file__
        sys.platform = system
        ours.multiprocessing_context = "fork"

        def epoch(loader):
            torch.manual_seed(0)
            return [batch.tolist() for batch in loader]

        theirs = torch.utils.data.DataLoader(range(9), 2, True)
        assert epoch(ours) == epoch(pickle.loads(pickle.dumps(DataLoader(range(9), 2, True)))) == epoch(theirs)
        assert isinstance(ours, type(theirs)) and not hasattr(ours, "state_dict")
        assert inspect.signature(ours.__init__) == inspect.signature(theirs.__init__)
    """
    run(source, system)
