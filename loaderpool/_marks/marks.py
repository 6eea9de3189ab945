"""Where a sampler or a stream is, as data.

A snapshot of its own state can cost more than a batch. So a mark is an anchor, which has the latest snapshot, and a
count of the reads since. The order of these tuples' fields is part of the saved format.
"""

import pickle
from functools import cached_property
from typing import Any, NamedTuple

from loaderpool._errors import raise_if_from_handler

from . import plain


class Snapshot:
    """Plain data as it was at one moment. It is kept in a form that is quick to make, and is text only once saved."""

    LARGE = 64 << 10

    def __init__(self, data: bytes | str | tuple[Any] | None, problem: str = "") -> None:
        self._data = data  # a pickle, the text, or a value that nobody changes
        self.problem = problem  # why there is no text

    @property
    def size(self) -> int:
        return len(self._data or "")

    @property
    def is_large(self) -> bool:
        return self.size >= self.LARGE

    @cached_property
    def text(self) -> str | None:
        try:
            return plain.dumps(self.value()) if isinstance(self._data, bytes | tuple) else self._data
        except Exception as error:
            raise_if_from_handler(error)
            self.problem = str(error)
            return None

    def value(self) -> Any:
        if isinstance(self._data, bytes):
            return pickle.loads(self._data)
        return self._data[0] if isinstance(self._data, tuple) else plain.loads(self._data or '{"dict":[]}')


Draws = dict[str, Snapshot]  # the states of generators


class Start(NamedTuple):
    """How a sampler's pass began."""

    epoch: int
    sampler_epoch: int | None
    batch_size: int | None
    drop_last: bool
    draws: Draws  # by "step/generator". It fills as the pass takes those steps


class Anchor(NamedTuple):
    """A point to read on from: within a pass, or with 0 batches between two passes."""

    snapshot: Snapshot | None = None  # the states of the "iterable" and the "iterator"
    start: Start | None = None
    batches: int = 0
    place: int = 0
    digest: tuple[int, int] = (0, 0)
    earlier: "Mark | None" = None  # the same point, as reads since an older anchor
    drew: bool = False  # the last of those drew random numbers
    broken_off: bool = False  # it is between passes, and the last one was left unfinished


class Check(NamedTuple):
    """What tells whether a stream that is read again gives the same batch."""

    number: int  # from 1. Number 0 stands for the start, and has each generator that has moved since
    digest: int | None  # of its first items, unless those were another rank's
    before: Draws  # the generators that weren't as at the start, unless a seed decides them
    after: int  # a digest of all generators after it, or 0 if it drew nothing


class Mark(NamedTuple):
    """How far one pass has come."""

    batches: int = 0
    place: int = 0  # of the next sample
    digest: tuple[int, int] = (0, 0)  # of a sampler's indices so far
    anchor: Anchor = Anchor()
    ended: bool = False  # the anchor is then from after the pass, except in another anchor's `earlier`
    checks: tuple[Check, ...] = ()
    # A stream's batches that raised: each one's number, how many items it took, and a digest of the next.
    # The digest is 0 if it isn't known, and -1 if it wasn't the stream that raised.
    failures: tuple[tuple[int, int, int], ...] = ()

    @property
    def at_anchor(self) -> bool:
        return self.ended or self.batches == self.anchor.batches

    @property
    def broken_off(self) -> bool:
        """Whether stopping here leaves a pass unfinished."""
        return self.anchor.broken_off if self.ended or not self.batches else True

    def trimmed(self) -> "Mark":
        """With reads since its anchor, a mark needs no older one."""
        return self if self.at_anchor else self._replace(anchor=self.anchor._replace(earlier=None))

    def with_reads(self) -> "Mark | None":
        """The same point with at least one read since its anchor, if that is known."""
        return self.anchor.earlier if self.at_anchor else self.trimmed()

    def to_the_end(self, snapshot: Snapshot | None = None) -> "Mark":
        """After one more read, which finds nothing. `snapshot` is from after that."""
        reads = self._replace(anchor=self.anchor._replace(earlier=None), ended=True)
        return Mark(*self[:3], Anchor(snapshot, self.anchor.start, earlier=reads), ended=True)
