from typing import Any, final

from loaderpool._native.memory import Region

class SpanError(ValueError): ...

@final
class Span:
    """One leaf on its way into a message."""

@final
class Writer:
    structure: bytes
    def name(self, value: object) -> object:
        """A pickler's `persistent_id`."""
    def lay_out(self, region: Region | None = None, reserved: int = 0) -> int:
        """Returns the message's size. Leaves in the region's first `reserved` bytes stay where they are."""
    def write(self, region: Region) -> None: ...
    def to_bytes(self) -> bytes: ...

@final
class Reader:
    """With `lend`, large leaves are views of a region. All others are copies."""

    def __init__(self, message: bytes | Region, size: int, lend: bool) -> None: ...
    @property
    def structure(self) -> bytes: ...
    @property
    def has_leaves(self) -> bool: ...
    @property
    def has_tensors(self) -> bool: ...
    def leaf(self, name: object) -> Any:
        """An unpickler's `persistent_load`."""
