"""The main process's side of the slabs. It keeps their files, so that the next workers needn't make new ones.

The program may hold 32 slabs, or an eighth of `ulimit -n`, and further batches are copied to private memory. A finished
loader gives its slabs back within two seconds, and an idle persistent worker after ten.
"""

import resource
import threading
import weakref

from loaderpool._compat import WeakBag, cpython
from loaderpool._native.descriptor import Descriptor
from loaderpool._native.memory import GONE, Lease, Slab, Tally
from loaderpool._protocol import Message, SlabId

_MOST_LENT = 32
_SPARE_SECONDS = 1.5  # how long slabs wait for the next workers, before they go back to the system

_all: WeakBag["WorkerSlabs"] = WeakBag()


def descriptor_allowance(most: int) -> int:
    """How many slabs one use may keep open: a small share of the limit on descriptors."""
    return max(2, min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8))


class WorkerSlabs:
    """The slabs of one worker, and after it of the next."""

    def __init__(self) -> None:
        self.slabs: dict[int, tuple[Slab, Descriptor]] = {}
        self.tally = Tally()  # that of the loader which has them
        _all.add(self)

    def receive(self, answer: Message) -> None:
        """If its batch lies in a slab, its body becomes a lease of that, and its descriptor the slab's."""
        if (slab_id := answer.slab) != SlabId.INLINE:
            if (file := answer.descriptor) is None:
                slab, answer.descriptor = self.slabs[slab_id]
            else:
                slab = Slab(file)
                if slab_id != SlabId.SINGLE_USE:
                    self.slabs[slab_id] = slab, file
            answer.body = Lease(slab, answer.size, self.tally)
        if answer.trimmed:
            self.sweep()

    def sweep(self) -> None:
        self.slabs = {slab_id: pair for slab_id, pair in self.slabs.items() if pair[0].state != GONE}

    def reclaim(self) -> None:
        """Only once its worker has ended for certain: a live one could still write."""
        for slab, _ in self.slabs.values():
            slab.reclaim()
        self.sweep()


class SlabCache:
    """All the slabs of one loader. In a whole process, only the workers that ended last leave theirs behind."""

    def __init__(self) -> None:
        self.tally = Tally()
        self._most_lent = descriptor_allowance(_MOST_LENT)
        self._spare: _Spare | None = None

    def may_lend(self) -> bool:
        """False once the user keeps so many batches that further ones should be copied."""
        return self.tally.count < self._most_lent

    def take(self, workers: int) -> list[WorkerSlabs]:
        taken = _take_spare()[:workers]
        taken += [WorkerSlabs() for _ in range(workers - len(taken))]
        for slabs in taken:
            slabs.sweep()
            slabs.tally = self.tally
        return taken

    def put_back(self, sets: list[WorkerSlabs]) -> None:
        global _latest
        for slabs in sets:
            slabs.reclaim()
        if any(slabs.slabs for slabs in sets):
            _take_spare()
            self._spare = _Spare(sets)
            _latest = weakref.ref(self._spare)

    def clear(self) -> None:
        if self._spare is not None:
            self._spare.take()

    def shared_bytes(self) -> int:
        owned = [slabs for slabs in _all if slabs.tally is self.tally]
        # After close(), only the batches that are held count.
        return max(sum(slab.size for slabs in owned for slab, _ in list(slabs.slabs.values())), self.tally.size)


class _Spare:
    def __init__(self, sets: list[WorkerSlabs]) -> None:
        self._box = [sets]  # popping it is atomic
        self._taken = taken = threading.Lock()
        taken.acquire()
        spare = weakref.ref(self)

        def expire() -> None:
            if not taken.acquire(timeout=_SPARE_SECONDS) and (still_there := spare()):
                still_there.take()

        try:
            cpython.start_unlisted_thread(expire)
        except RuntimeError:  # no more threads, or the interpreter is ending
            self.take()

    def take(self) -> list[WorkerSlabs]:
        try:
            sets = self._box.pop()
        except IndexError:
            return []
        self._taken.release()
        return sets


_latest: weakref.ref[_Spare] | None = None


def _take_spare() -> list[WorkerSlabs]:
    spare = _latest and _latest()
    return spare.take() if spare else []


def forget_slabs() -> None:
    """In a forked child, which would otherwise keep alive every slab that its parent later drops."""
    for slabs in _all:
        for slab, _ in slabs.slabs.values():
            slab.unmap_unless_shared()
        slabs.slabs = {}
