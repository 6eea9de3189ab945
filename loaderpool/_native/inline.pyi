from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, final

from loaderpool._native.tasks import Reply, Task

@final
class InlineRunner:
    def __init__(
        self,
        scope: Any,
        loading: list[None],
        import_watch: Any,
        surround: Callable[[], AbstractContextManager[None]] | None,
    ) -> None: ...
    def make(self, worker: int, task: Task, fetcher: Any) -> Reply: ...
    def call(self, fetcher: Any, action: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...
