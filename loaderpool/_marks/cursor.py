"""Reading a sampler or a stream so that it can be brought back to any mark: to resume, or to undo prefetching.

`seek` loads the mark's snapshot and repeats the reads since. A load must be followed by a read. Many an iterable
starts over in `__iter__`, except after a load, so a loaded position that no read had used up would shorten the next
pass. That is why an anchor also keeps the reads that led to it from an older one.

Snapshots are taken after an epoch's first batch, after one that failed or, for a state under 64 KiB, drew random
numbers, and otherwise as often as takes about 1.5% of the time. Once the user has saved in mid-epoch, every batch has
one. If reading on from a snapshot gives other items, the pass is read from its start, or failing that a warning says
that some repeat. `timeout` doesn't limit that reading.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import repeat
from time import perf_counter
from typing import Any

from loaderpool._errors import raise_if_from_handler
from loaderpool._random import preserved

from . import plain
from .marks import Anchor, Mark, Snapshot
from .stateful import has_state

_SHARE_OF_TIME = 0.015  # for snapshots and checks that nobody has asked for
_END = object()


class Cursor(ABC):
    """`owner` has the state that outlasts a pass: `iterable` itself, a sampler that it wraps, or None."""

    def __init__(self, iterable: Any, owner: Any) -> None:
        self._iterable, self._owner = iterable, owner
        self._items: Iterator[Any] | None = None
        self._holders: dict[str, Any] = {}  # of the state within a pass
        self._loaded: dict[str, Any] = {}
        self._started, self._spent, self._cost = perf_counter(), 0.0, 0.0
        self._closing: Anchor | None = None
        self._drew = False  # in the last read
        self.resting = False  # no read is under way, and none has gone past `mark`
        self.mark = Mark()

    @abstractmethod
    def _repeat(self, mark: Mark) -> bool:
        """Opens the mark's anchor, and reads up to the mark. Returns whether that gave what it gave at first."""

    def seek(self, mark: Mark, goes_on: bool) -> bool:
        """Unless it `goes_on` with the pass, a new one comes next. False if the reads didn't repeat themselves."""
        anchor, within = mark.anchor, goes_on and mark.batches > 0 and not mark.ended
        if not mark.at_anchor:
            same = self._repeat(mark)
        elif within:
            same = self._go_on_at(anchor)
        else:
            same = anchor.earlier is None or self._repeat(anchor.earlier)
            if anchor.earlier is None or not self._is_as_in(anchor.snapshot, self.between_passes()):
                self._put_back(anchor)
        if within and same:
            self.mark = mark._replace(digest=self.mark.digest)  # which another rank's mark lacks
        elif not within:
            self.close()
        return same

    def _go_on_at(self, anchor: Anchor) -> bool:
        """By the reads that led there, unless those now lead to another state."""
        if anchor.earlier is not None:
            same = self._repeat(anchor.earlier)
            if self._is_as_in(anchor.snapshot, self._take(self._holders)):
                return same
        self._open(anchor)
        return True

    @staticmethod
    def _is_as_in(saved: Snapshot | None, now: Snapshot | None) -> bool:
        """Compares the holders that both have."""
        then, found = saved.value() if saved else {}, now.value() if now else {}
        names = [name for name in then if name in found]
        first, second = (Snapshot(([states[name] for name in names],)).text for states in (then, found))
        return first is not None and first == second

    def _open(self, anchor: Anchor) -> None:
        """The next read follows the anchor. One between passes must have been put back."""
        self.resting = False
        self.close()
        self._closing, self._drew = None, anchor.drew
        self._holders = {"iterable": self._owner} if self._owner is self._iterable else {}
        self._loaded = anchor.snapshot.value() if anchor.snapshot and anchor.batches else {}
        self._load("iterable", self._iterable, self._loaded)
        self.mark = Mark(anchor.batches, anchor.place, anchor.digest, anchor)

    def _load(self, name: str, holder: Any, states: dict[str, Any]) -> None:
        if name not in states:
            return
        if not callable(getattr(holder, "load_state_dict", None)):
            raise ValueError(
                f"The loaded state holds the state of the {name} of a {type(self._iterable).__name__}, which has no "
                "load_state_dict() now. Restore that method, or call set_epoch() instead of loading the state."
            )
        holder.load_state_dict(states[name])

    def items(self) -> Iterator[Any]:
        if self._items is None:
            items = iter(self._iterable)
            if items is self._iterable:  # its __iter__ may have reset it
                self._load("iterable", items, self._loaded)
            elif has_state(items):
                self._holders["iterator"] = items
            self._load("iterator", items, self._loaded)
            # islice() and a for loop would call its __iter__ again, which may start it over.
            self._items = items if type(items).__module__ == "builtins" else map(next, repeat(items))
        return self._items

    def _put_back(self, anchor: Anchor) -> None:
        """Gives the owner the anchor's state for a new pass, where no reads are known that lead to it.

        So it is with a sampler inside a wrapper, a state that the program has changed, and the formats before 3.
        """
        snapshot, states = anchor.snapshot, anchor.snapshot.value() if anchor.snapshot else {}
        with preserved():
            if "iterator" in states and anchor.batches:  # loading it may also set the owner's state or generator
                self._open(anchor)
                self.items()
                snapshot = snapshot if "iterable" in states else self.between_passes()
            if snapshot is None or "iterable" not in snapshot.value():
                return
            gave_item, _ = self._read_one(snapshot)
            if (anchor.broken_off or anchor.batches) and self._starts_over():
                self._read_one(snapshot)
            elif gave_item or anchor.broken_off or anchor.batches:
                self._load_owner(snapshot)

    def _starts_over(self) -> bool:
        """Whether, in the middle of a pass, it does anything else in the next one for having been loaded."""
        (_, after_one), (_, unloaded) = self._read_one(None), self._read_one(None)
        return not self._is_as_in(unloaded, self._read_one(after_one)[1])

    def _read_one(self, snapshot: Snapshot | None) -> tuple[bool, Snapshot | None]:
        self._load_owner(snapshot)
        return next(iter(self._owner), _END) is not _END, self.between_passes()

    def _load_owner(self, snapshot: Snapshot | None) -> None:
        self._load("iterable", self._owner, snapshot.value() if snapshot else {})

    @property
    def stateful(self) -> bool:
        """Whether it can have an anchor within this pass."""
        return bool(self._holders)

    @property
    def _time_to_spare_at(self) -> float:
        return self._started + (self._spent + self._cost) / _SHARE_OF_TIME

    @property
    def _has_time(self) -> bool:
        return perf_counter() >= self._time_to_spare_at

    def _anchor_at(self, mark: Mark) -> Anchor:
        snapshot = self._take(self._holders)
        earlier = mark.with_reads() if self._drew or not (snapshot and snapshot.is_large) else None
        return Anchor(snapshot, mark.anchor.start, *mark[:3], earlier, self._drew)

    def freshened(self, mark: Mark) -> Mark:
        """With an anchor just there, if that is where it rests. So a snapshot can wait until it is wanted."""
        if not self.resting or mark.batches != self.mark.batches or mark.at_anchor:
            return mark
        return mark._replace(anchor=self._closing or self._anchor_at(mark))

    def between_passes(self) -> Snapshot | None:
        return self._take({} if self._owner is None else {"iterable": self._owner})

    def _take(self, holders: dict[str, Any]) -> Snapshot | None:
        """A state that can't be kept must not stop a loop that never saves one."""
        if not holders:
            return None
        started = perf_counter()
        try:
            states = {name: holder.state_dict() for name, holder in holders.items()}
            try:
                return Snapshot(pickle.dumps(states))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise_if_from_handler(error)
                return Snapshot(plain.dumps(states))  # which names what is in the way
        except Exception as error:
            raise_if_from_handler(error)
            self._holders = {}
            return Snapshot(None, str(error) or type(error).__name__)
        finally:
            self._cost = perf_counter() - started
            self._spent += self._cost

    def close(self) -> None:
        """Lets go of the iterator, so that a generator's `finally` runs, unless others still refer to it."""
        if self._items is not None and self.resting and not self.mark.at_anchor:
            self._closing = self._anchor_at(self.mark)
        self._items = None
        self._holders.pop("iterator", None)
