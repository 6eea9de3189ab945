from collections.abc import Callable
from typing import Any, final

from loaderpool._native.chunks import Chunks

@final
class Pieces:
    def copy_column(self, column: Chunks, mapping: Chunks | None, target: Any) -> None: ...
    def copy_documents(
        self,
        dataset: Any,
        keys: tuple[Any, ...] | None,
        targets: list[Any],
        tidy: Callable[[int, Any, int, int, int], list[Any]],
    ) -> None: ...

@final
class Packer:
    def __init__(
        self, length: int, ends: Any, order: Any, firsts: Any, dtypes: dict[Any, Any], paddings: list[Any]
    ) -> None: ...
    @property
    def length(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtypes(self) -> dict[Any, Any]: ...
    def row(self, documents: Any, index: Any) -> dict[str, Any]: ...
    def write(self, documents: Any, rows: list[Any], slots: list[int], targets: list[Any]) -> None: ...

def measure(
    dataset: Any, lengths: Any, first: int, keys: tuple[Any, ...] | None, length_of: Callable[[int, Any], int]
) -> None: ...
