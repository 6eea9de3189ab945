"""`python -m loaderpool --stats`: each loader's stats, at exit."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from loaderpool._pipeline import BetweenIterators
from loaderpool._pools import before_exit

VARIABLE = "LOADERPOOL_STATS"
_MOST_KEPT = 100  # of the loaders that are gone

_living: list[Callable[[], object]] = []
_reports: list[tuple[int, str]] = []


def report_at_exit(kept: BetweenIterators, title: Callable[[], str]) -> None:
    if os.environ.get(VARIABLE):
        # An iterator may outlive its loader, but not what the loader keeps.
        _living.append(weakref.finalize(kept, _describe, os.getpid(), title(), vars(kept)))
        before_exit(_print_all, priority=110)


def _describe(pid: int, title: str, kept: dict[str, Any]) -> None:
    if (stats := kept["counters"].freeze(kept["slabs"].shared_bytes())).batches:
        _reports[:] = [*_reports[1 - _MOST_KEPT :], (pid, f"\n{title}, in process {pid}\n{stats}")]


def _print_all() -> None:
    for describe in _living:
        describe()
    for pid, text in _reports:
        if pid == os.getpid():  # and not its parent's
            print(text, file=sys.stderr)
