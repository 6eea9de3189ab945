import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from launching import ROOT

pytestmark = pytest.mark.timeout(600)

MAIN_JOB = """
import importlib.util, numpy, loaderpool
assert "site-packages" in loaderpool.__file__ and not importlib.util.find_spec("torch")
rows = numpy.arange(400_000).reshape(40, -1)
assert (numpy.concatenate(list(loaderpool.Loader(rows, 4, num_workers=2))) == rows).all()
"""


def call(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    """The working tree without anything built, as a clone would have it."""
    built = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=built)


def install_and_run(requirement, folder):
    call(sys.executable, "-m", "venv", "venv", cwd=folder)
    call("venv/bin/python", "-m", "pip", "install", requirement, cwd=folder)
    call("venv/bin/python", "-c", MAIN_JOB, cwd=folder)


def test_a_wheel_built_from_the_sdist_works(source, tmp_path):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as sources, zipfile.ZipFile(wheel) as files:
        assert not [name for name in sources.getnames() if "/_native/" in name and name.endswith(".c")]
        assert {"loaderpool/py.typed", "loaderpool/_native/stack.pyi"} <= set(files.namelist())
    install_and_run(wheel, tmp_path)


def test_installing_from_git_works(source, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
        call(*git, *arguments, cwd=source)
    install_and_run(f"git+file://{source}", tmp_path)


def test_other_systems_are_refused():
    pretend = "import runpy, sys; sys.platform = 'darwin'; runpy.run_path('setup.py')"
    result = subprocess.run([sys.executable, "-c", pretend], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "supports only Linux" in result.stderr and "darwin" in result.stderr
