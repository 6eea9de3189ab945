"""`python -m loaderpool script.py`: runs a program with every torch DataLoader on our engine."""

import os
import sys
from pathlib import Path

from loaderpool._fallback import refusal

_USAGE = """usage: python -m loaderpool [--stats] script.py [arguments]
       python -m loaderpool [--stats] -m module [arguments]

Runs the program as Python would, with every torch DataLoader on loaderpool's engine, also in the processes that it
starts. --stats prints each loader's stats at exit, or says that none ran on the engine."""


def main() -> None:
    """Starts Python anew, since the program may have to set variables before NumPy or torch is imported."""
    given, environment = sys.argv[1:], dict(os.environ)
    program = given[1:] if given[:1] == ["--stats"] else given
    if program[:1] in (["-h"], ["--help"]):
        return print(_USAGE)
    if not program or program == ["-m"] or (program[0].startswith("-") and program[0] != "-m"):
        sys.exit(_USAGE)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("python -m loaderpool can't work under -E, -I or -S. Call loaderpool.torch.install() in the program.")
    if sys.platform != "linux":
        sys.exit(refusal("python -m loaderpool"))
    if program is not given:
        from loaderpool._report import VARIABLE, variables_for_stats

        environment = variables_for_stats() | environment | {VARIABLE: "1"}  # an enclosing command has the last word
    search = str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    *flags, last = sys.orig_argv[1 : -len(given)]
    if last == "loaderpool":
        last = flags.pop()
    joined = last.partition("m")[0]  # as in -um
    os.execve(sys.executable, [sys.executable, *flags, *[joined] * (joined != "-"), *program], environment)


if __name__ == "__main__":
    main()
