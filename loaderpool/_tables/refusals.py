"""Sparing short epochs the time of tracing a dataset again and again, only to decline it."""

import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from loaderpool._compat import TableOf

from .trace import Declined

_FREE = 6  # tries in a row, before any is spared
_SPACING = 200  # so tracing takes at most one part in this of the time


class _Refusal(NamedTuple):
    dataset: Any  # a weak reference, which takes the entry out
    reason: str
    tries: int
    until: float


_latest: dict[int, _Refusal] = {}  # by the dataset's id


def remembering(dataset: Any, find: Callable[[], TableOf]) -> TableOf:
    key, started = id(dataset), perf_counter()
    if (latest := _latest.get(key)) is not None and latest.tries >= _FREE and started < latest.until:
        raise Declined(latest.reason)
    try:
        found = find()
    except Declined as declined:
        if type(dataset).__weakrefoffset__:
            until = started + _SPACING * (perf_counter() - started)
            # Python would lose what a signal handler raises in a callback, so this one runs no Python code.
            reference = weakref.ref(dataset, partial(_latest.pop, key))
            _latest[key] = _Refusal(reference, str(declined), 1 + (latest.tries if latest else 0), until)
        raise
    _latest.pop(key, None)
    return found
