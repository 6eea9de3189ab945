from collections.abc import Callable
from typing import Any, final

class Watch: ...

def differing(watches: list[Any], pagemap: int) -> list[int]:
    """The numbers of those that aren't as they were. `pagemap` is a descriptor of /proc/self/pagemap, or -1."""

@final
class Entries(Watch):
    """Whether a dict has the very same keys and values, and is still its `owner`'s `__dict__`."""

    def __init__(self, entries: dict[Any, Any], owner: Any = None) -> None: ...
    @property
    def keys(self) -> list[Any]: ...
    @property
    def values(self) -> list[Any]: ...

@final
class Memory(Watch):
    """The bytes of an array or tensor, or a list's pointers. `bytes_under` gives a buffer for anything else.

    A page that is still shared with a forked child hasn't been written. One that isn't may have been written by either,
    and counts as changed unless a digest shows otherwise. A view of memory that is gone counts as empty.
    """

    def __init__(self, value: Any, bytes_under: Callable[[Any], Any]) -> None: ...
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def is_large(self) -> bool: ...
    @property
    def has_digest(self) -> bool: ...
    def take_digest(self) -> None: ...
    def trust_pages(self, pagemap: int) -> bool:
        """Right after a fork. False if the pages tell nothing, as those that are pinned for a device."""
    def note_writes(self, pagemap: int) -> None:
        """Before another fork, which would share the written pages again."""
