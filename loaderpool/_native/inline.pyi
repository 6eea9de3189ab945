from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from loaderpool._native.mailbox import Mailbox
from loaderpool._native.tasks import Task

class Runner:
    """A subclass has `_on_error(fetcher, reply, error)`."""

    _fetchers: list[Any]
    _mailbox: Mailbox
    _surround: Callable[[], AbstractContextManager[None]] | None  # each step of loading
    _scope: Any
    _loading: list[None]
    _import_watch: Any  # None once the framework has been imported
    def _run(self, fetcher: Any, action: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """With `rng()` and the seeding of a newly imported framework left to the fetcher meanwhile."""
    def submit(self, worker: int, task: Task) -> None: ...
