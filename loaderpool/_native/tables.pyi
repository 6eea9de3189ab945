from collections.abc import Callable, Sequence
from typing import Any, final

from loaderpool._native.memory import Region

class Table: ...

@final
class Columns(Table):
    def __init__(self, read: Callable[[], Sequence[Any]]) -> None: ...

@final
class Selection(Table):
    def __init__(self, read: Callable[[], Any], inner: Table) -> None: ...

@final
class Concatenation(Table):
    def __init__(self, is_unchanged: Callable[[], bool], parts: list[Table], ends: list[int]) -> None: ...

@final
class Column: ...

def gather(
    table: Table, indices: Any, to_tensors: bool, contiguous_only: bool, reserve: Callable[[int], Region | None] | None
) -> list[Any] | None: ...
