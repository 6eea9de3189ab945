import gc
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import textwrap
import time
import types
from pathlib import Path

import pytest
from support import eventually, processes, resources

from loaderpool._pipeline import stages
from loaderpool._pools import shutdown

pytest_plugins = ["sampling"]

_DEFAULT_METHOD = multiprocessing.get_all_start_methods()[0]  # forkserver from Python 3.14 on


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell has its background jobs ignore it, and the tests' programs would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _imports_frozen():
    """Or each collection, as in the check for leaks, would walk all the objects of torch and the other libraries."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _helpers_started():
    """multiprocessing's own helper processes last as long as the session, so they must precede any count."""
    if _DEFAULT_METHOD == "forkserver":
        # As a program's main module would have them imported. Otherwise each of thousands of workers does.
        multiprocessing.set_forkserver_preload(["pytest", "support"])
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def _no_leaks(_helpers_started):
    before = resources()
    yield

    def leaked():
        return {kind: extra for kind, now in resources().items() if (extra := now - before[kind])}

    if leaked():
        sys.last_value = sys.last_traceback = sys.last_exc = None
        gc.collect()
        eventually(lambda: not leaked(), 7)  # after an error, workers end in the background
    assert not leaked()


def pytest_collection_modifyitems(items):
    """These compare with torch's loader, on datasets that it couldn't pickle."""
    for item in items:
        if item.path.parent.name in ("with_torch", "drop_in", "images", "frameworks"):
            item.add_marker("fork")


@pytest.fixture(autouse=True)
def _start_method(request):
    multiprocessing.set_start_method("fork" if request.node.get_closest_marker("fork") else _DEFAULT_METHOD, force=True)


@pytest.fixture
def relayed(monkeypatch):
    """The outcomes and numbers of the replies that the pinning thread has passed on. It keeps no batch alive."""
    seen = types.SimpleNamespace(outcomes=set(), numbers=set())

    class Noting(stages.Mailbox):
        def put(self, reply):
            super().put(reply)
            seen.outcomes.add(reply.outcome)
            seen.numbers.add(reply.number)

    monkeypatch.setattr(stages, "Mailbox", Noting)
    return seen


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", "Only a GPU test may skip."
    elif report.skipped and os.environ.get("LOADERPOOL_TEST_GPU"):
        report.outcome, report.longrepr = "failed", f"LOADERPOOL_TEST_GPU is set, and it skipped: {report.longrepr}"
    return report


class Script:
    """A program in a session of its own, so that it may signal its whole group."""

    def __init__(self, folder, source, arguments, launcher, env):
        path = folder / "program.py"
        path.write_text(textwrap.dedent(source))
        self._errors = folder / "stderr"
        search = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        quiet = "ignore:This DataLoader will create,ignore:This process (pid="
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*launcher, path, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": search, "PYTHONWARNINGS": quiet, "PYTHONUNBUFFERED": "", **env},
                start_new_session=True,
            )

    def readline(self):
        line = self.process.stdout.readline()
        assert line, self._errors.read_text()
        return line.strip()

    def members(self):
        return [p.pid for p in processes() if p.session == self.process.pid and p.state != "Z"]

    def finish(self, code=0, quiet=True, seconds=150):
        try:
            self.output = self.process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired as late:
            pytest.fail(f"It ran for over {seconds} s:\n{(late.output or b'').decode()}{self._errors.read_text()}")
        self.ended_at = time.monotonic()
        self.errors = self._errors.read_text()
        assert self.process.returncode == code, self.output + self.errors
        assert not quiet or self.errors == ""
        assert eventually(lambda: not self.members(), 2), "processes were left behind"
        return self

    def clean_up(self):
        for pid in self.members():
            os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture
def start(tmp_path, request):
    scripts = []

    def start(source, *arguments, launcher=(sys.executable,), env=None):
        if request.node.get_closest_marker("fork") and _DEFAULT_METHOD != "fork":
            source = textwrap.dedent(source)
            source = f"import multiprocessing; multiprocessing.set_start_method('fork', True)\n{source}"
        scripts.append(Script(tmp_path, source, arguments, launcher, env or {}))
        return scripts[-1]

    yield start
    for script in scripts:
        script.clean_up()


@pytest.fixture
def run(start):
    """Runs a program that must exit with 0, write nothing on stderr and leave no process. Returns its output."""

    def run(source, *arguments, quiet=True, **options):
        return start(source, *arguments, **options).finish(quiet=quiet).output

    return run


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(shutdown, "GRACE", 0.2)


@pytest.fixture
def silent(capfd):
    yield
    assert capfd.readouterr().err == ""
