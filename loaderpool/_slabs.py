"""The main process's side of the slabs. It keeps their files, so that they outlive each worker."""

import os
import resource

from loaderpool._native.descriptor import Descriptor
from loaderpool._native.memory import GONE, Lease, Slab, Tally
from loaderpool._protocol import SINGLE_USE
from loaderpool._weak import WeakBag

_MOST_LENT = 32

_all_shelves: WeakBag["Shelf"] = WeakBag()


def descriptor_allowance(most: int) -> int:
    """How many slabs one use may keep open: a small share of the limit on descriptors."""
    return max(2, min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8))


class Shelf:
    """The slabs of one worker, and after it of the next."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self.slabs: dict[int, tuple[Slab, Descriptor]] = {}
        _all_shelves.add(self)

    def lease(self, slab_id: int, new_file: Descriptor | None, size: int) -> tuple[Lease, Descriptor]:
        if new_file is None:
            slab, file = self.slabs[slab_id]
        else:
            slab, file = Slab(new_file), new_file
            if slab_id != SINGLE_USE:
                self.slabs[slab_id] = slab, file
        return Lease(slab, size, self._tally), file

    def sweep(self) -> None:
        self.slabs = {slab_id: pair for slab_id, pair in self.slabs.items() if pair[0].state != GONE}

    def reclaim(self) -> None:
        """Only once its worker has ended for certain: a live one could still write."""
        for slab, _ in self.slabs.values():
            slab.reclaim()
        self.sweep()


class Store:
    """All the slabs of one loader."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._most_lent = descriptor_allowance(_MOST_LENT)
        self._spare: list[Shelf] = []
        self._shelves: WeakBag[Shelf] = WeakBag()

    def may_lend(self) -> bool:
        """False once the user keeps so many batches that further ones should be copied."""
        return self._tally.count < self._most_lent

    def take_shelf(self) -> Shelf:
        try:
            shelf = self._spare.pop(0)
        except IndexError:
            shelf = Shelf(self._tally)
            self._shelves.add(shelf)
        shelf.sweep()
        return shelf

    def put_back(self, shelves: list[Shelf]) -> None:
        """Keeps one set of shelves, however many iterators there were at once."""
        for shelf in shelves:
            shelf.reclaim()
        self._spare = shelves or self._spare

    def clear(self) -> None:
        self._spare = []

    def shared_bytes(self) -> int:
        shelved = sum(slab.size for shelf in self._shelves for slab, _ in list(shelf.slabs.values()))
        return max(shelved, self._tally.size)  # after close(), only the batches that are held count


def _forget_in_child() -> None:
    # A long-lived child would otherwise keep alive every slab that its parent later drops.
    for shelf in _all_shelves:
        for slab, _ in shelf.slabs.values():
            slab.unmap_unless_shared()
        shelf.slabs = {}


os.register_at_fork(after_in_child=_forget_in_child)
