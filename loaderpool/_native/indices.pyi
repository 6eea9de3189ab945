from collections.abc import Iterator
from typing import Any, final

@final
class Indices:
    """Stands for a list of ints. `data` holds them as 64-bit words."""

    def __init__(self, data: bytes) -> None: ...
    @property
    def data(self) -> bytes: ...
    def __len__(self) -> int: ...
    def __getitem__(self, where: Any, /) -> Any: ...
    def __iter__(self) -> Iterator[int]: ...
    def tolist(self) -> list[int]: ...

def as_indices(values: object) -> Indices | None:
    """For a list of nothing but plain ints."""

@final
class IndexReader:
    """Reads an iterator of indices, or with `in_blocks` of int64 arrays or Indices."""

    def __init__(self, items: Iterator[Any], in_blocks: bool = False) -> None: ...
    def take(self, count: int) -> list[Any] | Indices:
        """Fewer than `count` only at the end."""
