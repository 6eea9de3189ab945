"""Iterating a sampler or stream that may have its own `state_dict`, by torchdata's protocol.

A snapshot of that state can cost more than a batch. So a position is the latest snapshot and a count of the batches
since, which a resume reads again.
"""

import pickle
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from time import perf_counter
from typing import Any, NamedTuple

from . import plain
from .errors import raise_if_from_handler
from .generators import preserved

_SHARE_OF_TIME = 0.015  # for snapshots that nobody has asked for
_END = object()


def has_state(value: Any) -> bool:
    methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return methods and not _has_shuffle_buffer(value)


def epoch_of(target: Any) -> int | None:
    epoch: Any = getattr(target, "epoch", None)
    return int(epoch) if hasattr(epoch, "__index__") else None


def is_from_hugging_face(value: Any) -> bool:
    """Such a stream starts over in each pass, and keeps its epoch in memory that all its copies share."""
    return type(value).__module__.startswith("datasets.iterable_dataset")


def _has_shuffle_buffer(value: Any, depth: int = 0) -> bool:
    """A Hugging Face stream's state leaves that buffer out, and in a worker may not load. Reading forward is exact."""
    if not is_from_hugging_face(value) or depth > 64:
        return False
    parts = [getattr(value, name, None) for name in ("_ex_iterable", "ex_iterable")]
    parts += getattr(value, "ex_iterables", ())
    return "BufferShuffled" in type(value).__name__ or any(_has_shuffle_buffer(part, depth + 1) for part in parts)


class Snapshot:
    """States by holder, "iterable" or "iterator". They are pickled, which is quick, and become text only if saved."""

    def __init__(self, data: bytes | str | None, problem: str = "") -> None:
        self._data = data
        self._draws: dict[str, Any] = {}
        self.problem = problem  # why there is no text

    @property
    def size(self) -> int:
        return len(self._data or "")

    def with_draws(self, draws: Any) -> "Snapshot":
        """With the generators' states for the batches after it, which a Pass gives back as `draws`."""
        twin = Snapshot(self._data, self.problem)
        twin._draws = {"draws": draws}
        return twin

    @property
    def has_draws(self) -> bool:
        return "draws" in self.states()

    def has_states_of(self, other: "Snapshot") -> bool:
        return plain.dumps(self.states() | {"draws": None}) == plain.dumps(other.states() | {"draws": None})

    @cached_property
    def text(self) -> str | None:
        try:
            return plain.dumps(self.states()) if isinstance(self._data, bytes) or self._draws else self._data
        except Exception as error:
            raise_if_from_handler(error)
            self.problem = str(error)
            return None

    def states(self) -> dict[str, Any]:
        if isinstance(self._data, bytes):
            return dict(pickle.loads(self._data)) | self._draws
        return {} if self._data is None else dict(plain.loads(self._data)) | self._draws

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._data == other._data


class Mark(NamedTuple):
    """How far one pass over a sampler or a stream has come."""

    batches: int = 0
    place: int = 0  # of the next sample
    digest: tuple[int, int] = (0, 0)  # of a sampler's indices so far, to check it when it is read again
    snapshot: Snapshot | None = None
    snapshot_at: tuple[int, int, tuple[int, int]] = (0, 0, (0, 0))  # the three above when it was taken
    ended: bool = False  # the snapshot, like one at 0 batches, is then from between two passes
    # A stream's batches that raised: each one's number, how many items it took, and a digest of the next.
    # The digest is 0 if it isn't known, and -1 if it wasn't the stream that raised.
    failures: tuple[tuple[int, int, int], ...] = ()

    def with_snapshot(self, snapshot: Snapshot | None) -> "Mark":
        return self._replace(snapshot=snapshot, snapshot_at=self[:3])

    def at_snapshot(self) -> "Mark":
        return Mark(*self.snapshot_at, self.snapshot, self.snapshot_at)


class Pass:
    """One pass over `iterable`: from its start, or from a snapshot that was taken within a pass."""

    def __init__(self, iterable: Any, snapshot: Snapshot | None = None) -> None:
        self._iterable = iterable
        self._saved = {} if snapshot is None else snapshot.states()
        self.draws: Any = self._saved.get("draws")
        self._items: Iterator[Any] | None = None
        self._holders = {"iterable": iterable} if has_state(iterable) else {}
        self._started, self._spent, self._cost = perf_counter(), 0.0, 0.0
        self._closing: Snapshot | None = None
        self.resting_at: int | None = None  # the batches read, unless a read is under way
        self._load("iterable", iterable)

    @property
    def stateful(self) -> bool:
        return bool(self._holders)

    def _load(self, name: str, holder: Any) -> None:
        if name not in self._saved:
            return
        if not callable(getattr(holder, "load_state_dict", None)):
            raise ValueError(
                f"The loaded state holds the state of the {name} of a {type(self._iterable).__name__}, which has no "
                "load_state_dict() now. Restore that method, or call set_epoch() instead of loading the state."
            )
        holder.load_state_dict(self._saved[name])

    def items(self) -> Iterator[Any]:
        if self._items is None:
            items = iter(self._iterable)
            if items is self._iterable:  # its __iter__ may have reset it
                self._load("iterable", items)
            elif has_state(items):
                self._holders["iterator"] = items
            self._load("iterator", items)
            # islice() and a for loop would call its __iter__ again, which may start it over.
            self._items = items if type(items).__module__ == "builtins" else map(next, repeat(items))
        return self._items

    def again(self) -> Iterator[Any]:
        self._items = None
        return self.items()

    def after_first_read(self) -> None:
        # A Hugging Face stream would start from the loaded state again in every later pass.
        if self._saved and getattr(self._iterable, "_starting_state_dict", None):
            self._iterable._starting_state_dict = None

    def close(self) -> None:
        """Lets go of the iterator, so that a generator's `finally` runs, unless others still refer to it."""
        if self._items is not None and self.resting_at is not None:
            self._closing = self.snapshot()
        self._items = None
        self._holders.pop("iterator", None)

    def snapshot(self) -> Snapshot | None:
        return self._closing or self._take(self._holders, {})

    def snapshot_between(self, broken_off: bool = False) -> Snapshot | None:
        """For `restore`. `broken_off` says that the last pass was left unfinished."""
        holders = {"iterable": self._iterable} if "iterable" in self._holders else {}
        return self._take(holders, {"broken_off": True} if broken_off else {})

    @property
    def snapshot_is_cheap(self) -> bool:
        return self._spent + self._cost <= _SHARE_OF_TIME * (perf_counter() - self._started)

    def _take(self, holders: dict[str, Any], more: dict[str, Any]) -> Snapshot | None:
        """A state that can't be kept must not stop a loop that never saves one."""
        if not holders:
            return None
        started = perf_counter()
        try:
            states = {name: holder.state_dict() for name, holder in holders.items()} | more
            try:
                return Snapshot(pickle.dumps(states))
            except (pickle.PicklingError, TypeError, AttributeError) as error:  # such as a defaultdict of a lambda
                raise_if_from_handler(error)
                return Snapshot(plain.dumps(states))
        except Exception as error:
            raise_if_from_handler(error)
            self._holders = {}
            return Snapshot(None, str(error) or type(error).__name__)
        finally:
            self._cost = perf_counter() - started
            self._spent += self._cost


def restore(iterable: Any, snapshot: Snapshot | None) -> None:
    """Puts `iterable` back as it was between two passes.

    Loading isn't enough. Many an iterable starts over in `__iter__`, except after a load, when it goes on from the
    loaded position. Such a one has to use that position up first.
    """
    if snapshot is None or not (states := snapshot.states()):
        return
    with preserved():
        gave_item = _read_one(iterable, snapshot)
        if states.get("broken_off"):
            _read_one(iterable, None)  # to be in the middle of a pass for certain
            after_one = Pass(iterable).snapshot_between()
            _read_one(iterable, None)
            unloaded = Pass(iterable).snapshot_between()
            _read_one(iterable, after_one)
            loaded = Pass(iterable).snapshot_between()
            if unloaded and loaded and unloaded.text != loaded.text:
                _read_one(iterable, snapshot)
                return
        if gave_item or states.get("broken_off"):
            Pass(iterable, snapshot).after_first_read()


def load_between(iterable: Any, snapshot: Snapshot) -> bool:
    """`restore` for a stream, whose items may be gone once read. Returns whether its next pass may be an empty one."""
    if snapshot.states().get("broken_off"):
        restore(iterable, snapshot)
        return False
    Pass(iterable, snapshot)
    return True


def _read_one(iterable: Any, snapshot: Snapshot | None) -> bool:
    one = Pass(iterable, snapshot)
    gave_item = next(iter(iterable), _END) is not _END
    one.after_first_read()
    return gave_item
