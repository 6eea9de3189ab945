"""Keeping samples and batches right when the code that makes them reuses its buffers.

The default collation needs no guard, since it copies each sample before it fetches the next, and a worker's batch is
always a copy. The guards here are for a `collate_fn`, a `StackDataset`, and loading without workers. They see only the
arrays inside dicts, lists and tuples. The check of samples runs on an epoch's first two batches, so it misses a ring of
buffers. With a seed, `Unsharer` never stops.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from loaderpool._compat import framework
from loaderpool._native.leaves import leaf_bytes
from loaderpool._native.unshare import unshare
from loaderpool._objects import tree

Finish = Callable[[list[Any], bool], Any]  # given the samples, and whether they are more than a single one

_MOST_CHECKED_BYTES = 64 << 20
_WATCHED, _FEWEST_WATCHED = 8, 4  # batches. Large ones are watched only until they come to _MOST_CHECKED_BYTES
_CHEAP_COPIES, _CHEAP_BYTES = 4, 32 << 10  # for each batch. So much takes a few microseconds

_Pair = list[Any]  # a copy and its original
_unshare = partial(unshare, framework, tree.snapshot)
_COPY = partial(_unshare, None)


@dataclass
class Reuse:
    """Whether the dataset overwrites a sample when it makes the next."""

    found: bool = False
    checks_left: int = 2


class CarefulGatherer:
    """`finish` gets the samples themselves, unless making the second was seen to change the first."""

    def __init__(self, finish: Finish, reuse: Reuse) -> None:
        self._samples: list[Any] = []
        self._finish = finish
        self._reuse = reuse
        self._first_as_it_was: list[Any] = []

    def add(self, sample: Any) -> None:
        reuse = self._reuse
        if self._first_as_it_was:
            first = self._first_as_it_was.pop()
            if _contents(first) != _contents(self._samples[0]):
                reuse.found, self._samples[0] = True, first
        elif reuse.checks_left and not reuse.found and not self._samples:
            reuse.checks_left -= 1
            if 0 < _size(sample) <= _MOST_CHECKED_BYTES:
                self._first_as_it_was.append(tree.snapshot(sample))
        self._samples.append(tree.snapshot(sample) if reuse.found else sample)

    def result(self) -> Any:
        return self._finish(self._samples, True)


def _size(value: Any) -> int:
    return sum(buffer.nbytes for buffer in tree.buffers(value))


def _contents(value: Any) -> list[bytes]:
    return [leaf_bytes(buffer) for buffer in tree.buffers(value)]


class Unsharer:
    """Without workers, copies the arrays of an epoch's batches that something else still refers to.

    With `may_stop` it watches the first batches, and stops if the copies are costly and all proved needless: the loop
    had dropped each, and each still equals its original. So the dataset reused none, and the loop wrote on none.
    """

    def __init__(self, may_stop: bool) -> None:
        self._watched: list[list[_Pair]] = []
        self._bytes = 0
        # Takes a list that holds just the batch. It is None while the batches are watched.
        self.settled: Callable[[list[Any]], Any] | None = None if may_stop else _COPY

    def watch(self, box: list[Any]) -> Any:
        if len(self._watched) >= (_WATCHED if self._bytes < _MOST_CHECKED_BYTES else _FEWEST_WATCHED):
            self.settled, self._watched = itemgetter(0) if self._were_needless() else _COPY, []
            return self.settled(box)
        batch = _unshare(pairs := list[_Pair](), box)
        self._watched.append(pairs)
        self._bytes += (size := sum(_size(copy) for copy, _ in pairs))
        if size > _MOST_CHECKED_BYTES:  # too much to hold on to
            self.settled, self._watched = _COPY, []
        return batch

    def _were_needless(self) -> bool:
        watched = self._watched
        if sum(map(len, watched)) <= _CHEAP_COPIES * len(watched) and self._bytes <= _CHEAP_BYTES * len(watched):
            return False
        # A loop still holds the batch before, and Lightning's the one before that.
        return all(_is_dropped(pair) for pairs in watched[:-2] for pair in pairs) and all(
            _contents(copy) == _contents(original) for pairs in watched for copy, original in pairs
        )


def _is_dropped(pair: _Pair) -> bool:
    _unshare(again := list[_Pair](), pair)
    return not again
