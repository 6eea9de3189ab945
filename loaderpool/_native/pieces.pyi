from collections.abc import Callable, Iterable
from typing import Any, final

from loaderpool._native.chunks import Chunks

@final
class Pieces:
    def __init__(
        self, rows: Iterable[int], slots: Iterable[int], length: int, ends: Any, order: Any, firsts: Any
    ) -> None: ...
    def number(self, target: Any) -> None: ...
    def pad(self, target: Any, value: Any) -> None: ...
    def copy_column(self, column: Chunks, mapping: Chunks | None, target: Any) -> None: ...
    def copy_documents(
        self,
        dataset: Any,
        keys: tuple[Any, ...] | None,
        targets: list[Any],
        tidy: Callable[[int, Any, int, int, int], list[Any]],
    ) -> None: ...

def measure(dataset: Any, lengths: Any, first: int, are_bare: bool, length_of: Callable[[int, Any], int]) -> None: ...
