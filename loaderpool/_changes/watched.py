"""Remembering one object of each sort, and saying what has changed in it.

A watch holds on to what it has seen, so an address that is the same is the same object.
"""

import array
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

from loaderpool._compat import Generator, framework
from loaderpool._native.watches import Entries, Memory, Watch
from loaderpool._objects import Explorer, Kind, Place, entries, is_special

from .fingerprint import is_plain


class _Absent:
    """No such key or attribute."""


ABSENT = _Absent()
UNKNOWN = _Absent()  # the old contents of an array


class Change(NamedTuple):
    place: Place
    old: Any
    new: Any
    owner: type | None = None  # the class of the object, if it is one's attribute


def is_same(old: Any, new: Any) -> bool:
    """A list or object that is replaced by an equal one has changed: that is how a program empties a cache."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if type(old) in (MethodType, BuiltinMethodType):
        return bool(old == new)
    return is_plain(old) and bool(old == new or (old != old and new != new))


def _changes(place: Place, kind: Kind, old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[Change]:
    for key in old | new:
        if not is_same(before := old.get(key, ABSENT), now := new.get(key, ABSENT)):
            yield Change(Place(place, kind, key), before, now)


class Watched:
    """One view of one object. Its `watch` says whether to ask for its `changes`, which with None are always asked."""

    watch: Watch | None = None

    def __init__(self, place: Place, kind: Kind, value: Any) -> None:
        self.place, self.kind, self.value = place, kind, value
        self.take()

    def take(self) -> None:
        """Remembers it as it is now."""

    def changes(self) -> Iterator[Change]:
        yield Change(self.place, UNKNOWN, self.value)


class WatchedDict(Watched):
    watch: Entries

    def _view(self) -> dict[Any, Any]:
        view: dict[Any, Any] = self.value if self.kind is Kind.ITEM else Explorer().views(self.value)[self.kind]
        return view

    def take(self) -> None:
        is_instance = self.kind is Kind.ATTRIBUTE and not issubclass(type(self.value), type)
        self.watch = Entries(self._view(), self.value if is_instance else None)

    def changes(self) -> Iterator[Change]:
        old, new = dict(zip(self.watch.keys, self.watch.values)), dict(entries(self._view()))
        if self.kind is Kind.ITEM and [key for key in new if key in old] != [key for key in old if key in new]:
            yield Change(self.place, old, self.value)  # its order
        for change in _changes(self.place, self.kind, old, new):
            if self.kind is not Kind.ATTRIBUTE:
                yield change
            elif not (change.old is ABSENT and is_special(change.place.key)):
                yield change._replace(owner=type(self.value))


class WatchedList(Watched):
    def take(self) -> None:
        self._items, self.watch = list.copy(self.value), Memory(self.value, bytes)

    def changes(self) -> Iterator[Change]:
        if len(self._items) != list.__len__(self.value):
            yield Change(self.place, self._items, self.value)
            return
        for at, (old, new) in enumerate(zip(self._items, list.__iter__(self.value))):
            if old is not new and not is_same(old, new):
                yield Change(Place(self.place, Kind.ITEM, at), old, new)


class WatchedBytes(Watched):
    def take(self) -> None:
        self.watch = Memory(self.value, lambda value: framework().bytes_under(value) or _own_bytes(value))


class WatchedObjects(WatchedBytes):
    """An array whose bytes are addresses."""

    def take(self) -> None:
        super().take()
        self.items: list[Any] = np.ndarray.ravel(self.value).tolist()


class WatchedStrings(Watched):
    """An array of NumPy's StringDType, whose text lies elsewhere."""

    def take(self) -> None:
        self._copy = self.value.copy()

    def changes(self) -> Iterator[Change]:
        if not np.array_equal(self._copy, self.value, equal_nan=hasattr(self.value.dtype, "na_object")):
            yield from super().changes()


def _own_bytes(value: Any) -> Any:
    return value if isinstance(value, bytearray | array.array) else b""


class WatchedParts(Watched):
    def __init__(self, place: Place, kind: Kind, value: Any, read: Callable[[Any], dict[Any, Any]]) -> None:
        self._read = read
        super().__init__(place, kind, value)

    def take(self) -> None:
        self._parts = self._read(self.value)

    def changes(self) -> Iterator[Change]:
        return _changes(self.place, self.kind, self._parts, self._read(self.value))


class WatchedItems(Watched):
    """A set or deque. Past the budget, the length and the first `most` items of any container."""

    def __init__(self, place: Place, value: Any, most: int) -> None:
        self._most = most
        super().__init__(place, Kind.ITEM, value)

    def _read(self) -> list[Any]:
        return [len(self.value), *islice(entries(self.value), self._most)]

    def take(self) -> None:
        self._items = self._read()

    def changes(self) -> Iterator[Change]:
        if not all(is_same(*pair) for pair in zip_longest(self._items, self._read())):
            yield from super().changes()


class WatchedSeed(Watched):
    """Draws are no change, since the workers' copies of a generator run on by themselves. A new seed is one."""

    value: Generator

    def take(self) -> None:
        self._memory = self.value.memory.tobytes()

    def changes(self) -> Iterator[Change]:
        if self.value.memory != self._memory and self.value.is_just_seeded():
            yield from super().changes()
