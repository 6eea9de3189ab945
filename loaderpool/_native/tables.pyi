from collections.abc import Callable, Sequence
from typing import Any, final

from loaderpool._native.memory import Region

class Table: ...
class Source(Table): ...

@final
class Evaluated(Source):
    def __init__(self, read: Callable[[Any], Sequence[tuple[Any, Any, Any]]]) -> None: ...

@final
class Columns(Source):
    def __init__(self, read: Callable[[], Sequence[Any]]) -> None: ...

@final
class Written(Source):
    def __init__(
        self, read: Callable[[], Sequence[Any]], write: Callable[[list[int], list[int], list[Any]], object]
    ) -> None: ...

@final
class Routed(Table):
    def __init__(self, route: Callable[[Any], Any], parts: list[Table | None]) -> None: ...

@final
class Selection(Table):
    def __init__(self, read: Callable[[], Any], inner: Table, kind: int) -> None: ...

@final
class Concatenation(Table):
    def __init__(self, is_unchanged: Callable[[], bool], parts: list[Table], ends: list[int]) -> None: ...

@final
class Column: ...

def gather(
    table: Table, indices: Any, to_tensors: bool, contiguous_only: bool, reserve: Callable[[int], Region | None] | None
) -> list[Any] | None: ...
