"""A worker's slabs: which one a batch goes into, and when one is given back to the system."""

from collections import deque
from dataclasses import dataclass

from loaderpool._native.descriptor import Descriptor, memory_file
from loaderpool._native.memory import FREE, GONE, HEADER, Slab
from loaderpool._native.spans import Writer
from loaderpool._protocol import SlabId

INLINE_BYTES = 16 << 10  # a message up to this size goes through the socket
_SMALL_SLAB = 256 << 10  # too small to be wasteful for any batch
_ROOMY = 4  # a slab suits batches down to this fraction of its size
_OUTLIER = 8  # a batch this many times larger than all recent ones gets a slab that isn't kept
_MISFIT_AGE = 16  # batches after which an unused slab that doesn't suit them is dropped
_SURPLUS_AGE = 64  # and one that suits them, but is more than the prefetching needs


@dataclass(eq=False)
class _Entry:
    id: int
    slab: Slab
    unsent: Descriptor | None  # the main process gets it with the first reply that uses the slab
    used: int


def _suits(slab: Slab, size: int) -> bool:
    return size <= slab.size <= max(size * _ROOMY, _SMALL_SLAB)


class SlabAllocator:
    """The worker chooses a slab only when it writes, so it touches as few as the loop's pace allows."""

    def __init__(self) -> None:
        self.spare = 0  # how many suitable slabs are never dropped
        self._entries: list[_Entry] = []
        self._next_id = 1
        self._clock = 0
        self._recent: deque[int] = deque(maxlen=_MISFIT_AGE)
        self._claimed: _Entry | None = None
        self._reserved = 0
        self._extra = 0  # what the last message needed beyond its reserved part
        self._trimmed = False

    def adopt(self, slab_id: int, file: Descriptor) -> None:
        self._entries.append(_Entry(slab_id, Slab(file), None, self._clock))
        self._next_id = max(self._next_id, slab_id + 1)
        file.close()

    def reserve(self, size: int) -> Slab | None:
        """Memory for collation to write into, which `pack` then leaves in place."""
        self.cancel()
        if size <= INLINE_BYTES:
            return None
        self._claimed, self._reserved = self._claim(size + self._extra), size
        return self._claimed.slab

    def cancel(self) -> None:
        if self._claimed is not None:
            self._claimed.slab.state = FREE
        self._claimed, self._reserved = None, 0

    def pack(self, writer: Writer) -> tuple[int, int, bytes, Descriptor | None]:
        """Writes a message. Returns the slab's id, the size, the inline bytes, and a new slab's file."""
        entry = self._claimed
        size = writer.lay_out(entry.slab if entry else None, self._reserved)
        if entry is None and size <= INLINE_BYTES:
            self._recent.append(size)
            return SlabId.INLINE, size, writer.to_bytes(), None
        if entry is not None:
            self._extra = size - self._reserved
        if entry is None or size > entry.slab.size:
            size = writer.lay_out()
            outgrown, entry = entry, self._claim(size)
            self._claimed = entry
            if outgrown is not None:
                self._drop(outgrown)
        writer.write(entry.slab)
        self._claimed, self._reserved = None, 0
        self._recent.append(size)
        file, entry.unsent = entry.unsent, None
        return entry.id, size, b"", file

    def tick(self) -> bool:
        """Called once a batch. Returns whether memory was given up since the last call."""
        self._clock += 1
        if not self._clock % 4 and self._recent:
            size, kept = self._recent[-1], 0
            for entry in list(self._entries):
                suits = _suits(entry.slab, size)
                kept += suits
                age = _MISFIT_AGE if not suits else _SURPLUS_AGE if kept > self.spare else self._clock
                state = entry.slab.state
                if state == GONE or (state == FREE and self._clock - entry.used > age):
                    self._drop(entry)
        trimmed, self._trimmed = self._trimmed, False
        return trimmed

    def rest(self) -> None:
        """Gives back the pages of the free slabs. The main process holds their files, so dropping them wouldn't."""
        for entry in self._entries:
            if entry.slab.state == FREE:
                entry.slab.empty()

    def _claim(self, size: int) -> _Entry:
        for entry in self._entries:
            if entry.slab.state == FREE and _suits(entry.slab, size):
                break
        else:
            entry = self._create(size)
        entry.used = self._clock
        entry.slab.claim(size)
        return entry

    def _create(self, size: int) -> _Entry:
        outlier = bool(self._recent) and size > max(max(self._recent) * _OUTLIER, 16 * _SMALL_SLAB)
        for old in list(self._entries):
            state = old.slab.state
            # Batches have grown, and the new slab can serve for one that is a little smaller.
            if state == GONE or (state == FREE and size // 2 < old.slab.size < size):
                self._drop(old)
        file = memory_file(b"loaderpool-slab")
        # The headroom costs nothing until it is written.
        file.fix_size((HEADER + size + size // 8 + 8191) & -4096)
        entry = _Entry(SlabId.SINGLE_USE if outlier else self._next_id, Slab(file), file, self._clock)
        if outlier:
            self._trimmed = True
        else:
            self._entries.append(entry)
            self._next_id += 1
        return entry

    def _drop(self, entry: _Entry) -> None:
        entry.slab.state = GONE
        if entry in self._entries:
            self._entries.remove(entry)
        self._trimmed = True
