"""The user's objects as they were when persistent workers took their copies, and what has changed in them since.

Each later look is native, and Python compares only what that finds.

Under fork the kernel says which pages of a large array were written, so a write that changes nothing may replace the
workers once. Otherwise each writable array is read at each look. Seeding a generator is a change, and drawing from it
is none. Nor are the latest draws that Albumentations' and MONAI's transforms keep, or a Lightning `Trainer`, apart from
a `current_epoch` that the user's code reads. An extension's object is compared by identity.
"""

import array
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from loaderpool._compat import SharedMappings, WeakBag, framework
from loaderpool._errors import ignoring
from loaderpool._native.descriptor import page_map
from loaderpool._native.watches import Memory, Watch, differing
from loaderpool._objects import Explorer, Kind, Place, is_programs
from loaderpool._random import as_generator

from .fingerprint import is_plain
from .watched import (
    ABSENT,
    UNKNOWN,
    Change,
    Watched,
    WatchedBytes,
    WatchedDict,
    WatchedItems,
    WatchedList,
    WatchedObjects,
    WatchedParts,
    WatchedSeed,
    WatchedStrings,
    is_same,
)

# Of the arrays in long containers.
_MOST_ARRAYS, _MOST_BYTES = 500, 32 << 20
_MOST_ITEMS = 4_000_000  # of all containers together
_GLIMPSE = 256  # items of a container that is past that
_READ_AT_ONCE = 16 << 20  # bytes of large arrays that get a digest before a fork
_MOST_CHANGES = 256  # in one container. With more, it has changed as a whole
_UNWATCHED = Watch()

_forked: WeakBag["ChangeWatch"] = WeakBag()


@contextmanager
def _pagemap() -> Iterator[int]:
    """-1 where there is none."""
    with ExitStack() as stack:
        fd = -1
        with ignoring(OSError):
            fd = stack.enter_context(closing(page_map())).fd
        yield fd


def _is_read_only(value: Any) -> bool:
    while isinstance(value, np.ndarray) and not value.flags.writeable:
        if value.base is None or isinstance(value.base, bytes):
            return True
        value = value.base
    return False


class ChangeWatch:
    """Make it before the workers start, since it writes on the objects' pages, and call `arm` once they have.

    Args:
        forks: The workers are forked, so its pages tell whether a large array was written.
        reads_all: Even so every array gets a digest, since the workers may write on their copies.
    """

    def __init__(self, roots: dict[str, Any], forks: bool, reads_all: bool = False) -> None:
        self._roots, self._forks, self._reads_all = roots, forks, reads_all
        self._start()

    def _start(self) -> None:
        self._explorer = Explorer(spread=True).start_at(self._roots)
        self._watched: list[Watched] = []
        self._items = self._arrays = self._bytes = 0
        self._explore()
        room = _READ_AT_ONCE if self._forks and not self._reads_all else 0
        for memory in sorted(self._memories(), key=lambda each: each.end - each.start):
            if (room := room - (memory.end - memory.start) * memory.is_large) >= 0:
                memory.take_digest()

    def _explore(self) -> None:
        mappings = SharedMappings()
        for place, value, views in self._explorer:
            self._explorer.keep_looking()
            with ignoring(RuntimeError):  # another thread is changing it
                self._watched += self._watch_itself(place, value, mappings)
                self._watched += [each for kind in views if (each := self._watch_view(place, value, kind, views[kind]))]
            if self._arrays >= _MOST_ARRAYS or self._bytes >= _MOST_BYTES:
                self._explorer.leave_long_containers()

    def _watch_itself(self, place: Place, value: Any, mappings: SharedMappings) -> list[Watched]:
        if not (issubclass(type(value), np.ndarray | bytearray | array.array) or framework().is_tensor(value)):
            return [WatchedSeed(place, Kind.ITEM, generator)] if (generator := as_generator(value)) else []
        watched = WatchedBytes(place, Kind.ITEM, value)
        assert isinstance(watched.watch, Memory)
        if self._explorer.is_in_long_container:
            self._arrays, self._bytes = self._arrays + 1, self._bytes + watched.watch.end - watched.watch.start
        if (shared := mappings.at(watched.watch.start)) and (self._forks or mappings.file_of(shared) is not None):
            return []
        if not self._forks and _is_read_only(value):
            return []
        if not (isinstance(value, np.ndarray) and value.dtype.hasobject and self._has_room(value.size)):
            return [watched]
        if value.dtype.kind == "T":
            return [WatchedStrings(place, Kind.ITEM, value)]
        self._explorer.add_items(place, (objects := WatchedObjects(place, Kind.ITEM, value)).items)
        return [objects]

    def _has_room(self, items: int) -> bool:
        if fits := items <= _GLIMPSE or self._items + items <= _MOST_ITEMS:
            self._items += items
        return fits

    def _watch_view(self, place: Place, value: Any, kind: Kind, view: Any) -> Watched | None:
        if kind.is_computed:
            views = self._explorer.views
            return WatchedParts(place, kind, value, lambda owner: views(owner)[kind])
        if issubclass(type(view), tuple | frozenset) or (
            kind is Kind.ATTRIBUTE and not view and framework().is_tensor(value)
        ):
            return None
        fits = self._has_room(len(view))
        if issubclass(type(view), list):
            return (WatchedList if fits else WatchedBytes)(place, kind, value)
        if issubclass(type(view), dict) and (fits or kind is Kind.ATTRIBUTE):
            return WatchedDict(place, kind, value)
        return WatchedItems(place, value, _MOST_ITEMS if fits else _GLIMPSE)

    def _memories(self) -> list[Memory]:
        return [each.watch for each in self._watched if type(each.watch) is Memory]

    def arm(self) -> None:
        with _pagemap() as pagemap:
            for memory in self._memories():
                if not (self._forks and memory.trust_pages(pagemap)) or self._reads_all:
                    memory.take_digest()
        self._list_watches()
        if self._forks:
            _forked.add(self)

    def _list_watches(self) -> None:
        self._watches = [each.watch or _UNWATCHED for each in self._watched]
        self._always = [number for number, each in enumerate(self._watched) if each.watch is None]
        self._large = [each for each in self._memories() if each.is_large]

    def changes_with(self, roots: dict[str, Any]) -> list[Change]:
        """Also of the roots themselves."""
        replaced = [name for name in roots if not is_same(self._roots[name], roots[name])]
        return [Change(Place(None, Kind.VARIABLE, name), UNKNOWN, roots[name]) for name in replaced] + self.changes()

    def changes(self) -> list[Change]:
        """Whatever was rewritten with the same values is remembered anew."""
        with _pagemap() if self._large and self._forks else nullcontext(-1) as pagemap:
            suspects = differing(self._watches, pagemap)
        found, self._changed = [], list[Watched]()
        for watched in (self._watched[number] for number in suspects + self._always):
            if changes := list(islice(watched.changes(), _MOST_CHANGES + 1)):
                found += changes if len(changes) <= _MOST_CHANGES else [Change(watched.place, UNKNOWN, watched.value)]
                self._changed.append(watched)
            elif watched.watch is not None:
                watched.take()
        if suspects and not found:
            self.arm()
        return found

    def is_unused_attribute(self, change: Change) -> bool:
        """A plain attribute that the program's own code in these objects never names, such as `args.step`."""
        is_own = change.owner in (Namespace, SimpleNamespace) or (change.owner and is_programs(change.owner.__module__))
        return bool(is_own) and is_plain(change.new) and not self._explorer.is_named(change.place.key)

    @property
    def may_be_mistaken(self) -> bool:
        """Whether the latest changes include an array of which nothing is known but that a page was written."""
        return any(type(each.watch) is Memory and not each.watch.has_digest for each in self._changed)

    def accept(self, changes: list[Change]) -> None:
        """The workers have these, which are the latest `changes`."""
        if all(change.old is ABSENT or is_plain(change.old) for change in changes):
            for watched in self._changed:
                watched.take()
            for change in changes:
                self._explorer.add(change.place, change.new)
            self._explore()
        else:  # what is gone is to be let go of
            self._start()
        self.arm()


def note_writes() -> None:
    """Before any fork."""
    if memories := [memory for each in _forked for memory in each._large]:
        with _pagemap() as pagemap:
            for memory in memories:
                memory.note_writes(pagemap)


def forget_watches() -> None:
    """In a forked child."""
    global _forked
    _forked = WeakBag()
