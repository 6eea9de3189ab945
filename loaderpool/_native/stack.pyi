from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, final, type_check_only

from loaderpool._native.memory import Region

MAX_DEPTH: int

@type_check_only
class _Rules(Protocol):
    to_tensors: bool
    spill_strided: bool
    customised: tuple[Any, ...]
    def snapshot(self, value: Any) -> Any: ...
    def rebuild(self, model: Any, contents: Any) -> Any: ...
    def general(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any: ...
    def too_deep(self, path: tuple[Any, ...]) -> NoReturn: ...

@final
class Node: ...

@final
class Stacker:
    def __init__(
        self, rules: _Rules, capacity: int, exact: bool = True, reserve: Callable[[int], Region | None] | None = None
    ) -> None: ...
    def add(self, sample: Any) -> None: ...
    def result(self) -> Any: ...
