from typing import Any

from loaderpool._native.descriptor import Descriptor

HEADER: int
FREE: int
BUSY: int
GONE: int

def pid() -> int: ...

class Region:
    """Writable memory that lasts as long as this object."""

    @property
    def size(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Copy(Region):
    """Of a message that has come from elsewhere, in this process's own memory."""

    def __init__(self, source: Any) -> None: ...

class Mapping(Region):
    def __init__(self, file: Descriptor) -> None: ...
    def prefault(self) -> None: ...

class Slab(Mapping):
    """A mapping that starts with a state which the worker and the main process share."""

    state: int
    def claim(self, size: int) -> None:
        """Worker: marks it busy, and maps its first `size` bytes ahead of the writes."""
    def empty(self) -> None:
        """Worker: gives a free slab's pages back to the system."""
    def reclaim(self) -> None:
        """Main process: frees it if a worker that has ended left it busy."""
    def unmap_unless_shared(self) -> None:
        """Forked child: lets go of it, unless a batch that the user holds points into it."""

class Tally:
    """Counts the leases that lie under batches which users hold."""

    @property
    def count(self) -> int: ...
    @property
    def size(self) -> int: ...

class Lease(Region):
    """The first `size` bytes of a busy slab, which is freed when this object dies."""

    def __init__(self, slab: Slab, size: int, tally: Tally) -> None: ...
