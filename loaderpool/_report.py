"""`python -m loaderpool --stats`: each loader's stats, at exit.

The program's first process holds an empty memory file, and any process that runs a loader gives it a byte. If it is
still empty at exit, `_startup/sitecustomize.py` says that none did.
"""

import fcntl
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from loaderpool._errors import ignoring
from loaderpool._pipeline import BetweenIterators
from loaderpool._pools import before_exit

VARIABLE = "LOADERPOOL_STATS"
_SIGN = "LOADERPOOL_STATS_SIGN"  # that file's path under /proc, and its name
_MOST_KEPT = 100  # of the loaders that are gone

_living: list[Callable[[], object]] = []
_reports: list[tuple[int, str]] = []


def variables_for_stats() -> dict[str, str]:
    """For the program that this process is about to become."""
    name = f"loaderpool-stats-{os.urandom(8).hex()}"
    kept = fcntl.fcntl(os.memfd_create(name), fcntl.F_DUPFD, 3)  # it outlasts exec, and is no standard stream
    return {_SIGN: f"/proc/{os.readlink('/proc/self')}/fd/{kept} {name}"}


def report_at_exit(kept: BetweenIterators, title: Callable[[], str]) -> None:
    if os.environ.get(VARIABLE):
        users: set[int] = set()  # a forked rank may run a loader that its parent made
        kept.on_iter = partial(_note_run, users)
        # An iterator may outlive its loader, but not what the loader keeps.
        _living.append(weakref.finalize(kept, _describe, users, title(), vars(kept)))


def _note_run(users: set[int]) -> None:
    if os.getpid() not in users:
        users.add(os.getpid())
        before_exit(_print_all, priority=110)
        path, _, name = os.environ.get(_SIGN, "").partition(" ")
        with ignoring(OSError):
            if os.readlink(path).startswith(f"/memfd:{name}"):  # or the number is another file's by now
                os.truncate(path, 1)


def _describe(users: set[int], title: str, kept: dict[str, Any]) -> None:
    if (pid := os.getpid()) in users and (stats := kept["counters"].freeze(kept["slabs"].shared_bytes())).batches:
        _reports[:] = [*_reports[1 - _MOST_KEPT :], (pid, f"\n{title}, in process {pid}\n{stats}")]


def _print_all() -> None:
    for describe in _living:
        describe()
    for pid, text in _reports:
        if pid == os.getpid():  # and not its parent's
            print(text, file=sys.stderr)
