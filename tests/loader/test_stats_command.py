"""`python -m loaderpool --stats` says when no loader ran on our engine, in any of the program's processes."""

import signal
import sys

import pytest

PROGRAM = """
    import os, signal, subprocess, sys

    def python(source, *options):
        subprocess.run([sys.executable, *options, source])

    def in_a_fork(action):
        if not os.fork():
            action(), sys.exit()
        os.wait()

    MAKE = "import loaderpool, os; loader = loaderpool.Loader(range(4), 2)"
    %s
"""


@pytest.mark.parametrize(
    ("main", "code", "said", "reports"),
    [
        ("sys.exit(3)", 3, 1, 0),
        ("1 / 0", 1, 1, 0),
        ("python('', '-c'); in_a_fork(list); exec(MAKE)", 0, 1, 0),
        ("os.execv(sys.executable, [sys.executable, '-c', ''])", 0, 1, 0),
        ("python('this', '-m', 'loaderpool', '--stats', '-m')", 0, 1, 0),
        ("python(MAKE + '; list(loader)', '-c')", 0, 0, 1),
        ("python(MAKE + '; list(loader); os.kill(os.getpid(), 9)', '-c')", 0, 0, 0),
        ("exec(MAKE); in_a_fork(lambda: list(loader))", 0, 0, 1),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, 0, 0),
        ("os.closerange(2, 99)", 0, 0, 0),
    ],
)
@pytest.mark.sweep(3)
def test_it_says_once_and_truly_that_none_ran(main, code, said, reports, start, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    launcher = sys.executable, "-m", "loaderpool", "--stats"
    errors = start(PROGRAM % main, launcher=launcher, env={"TMPDIR": str(temporary)}).finish(code, quiet=False).errors
    assert (errors.count("No loader ran on loaderpool's engine"), errors.count(", in process ")) == (said, reports)
    assert not list(temporary.iterdir())
