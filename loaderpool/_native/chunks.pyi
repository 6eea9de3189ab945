from collections.abc import Callable
from typing import Any, final

@final
class Chunks:
    def __init__(
        self, open: Callable[[int], tuple[Any, Any]], lengths: list[int], dtype: Any, shape: tuple[int, ...]
    ) -> None: ...
    def take(self, rows: Any) -> Any: ...
