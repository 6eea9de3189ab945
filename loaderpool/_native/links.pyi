from collections import deque
from collections.abc import Callable
from typing import Any, final

from loaderpool._native.channel import Channel
from loaderpool._native.descriptor import Descriptor
from loaderpool._native.memory import Lease
from loaderpool._native.tasks import Reply, Task

TASK: int
LONG_TASK: int  # bytes of indices, past which `_pack` decides how they travel

class EncodedReply(Reply):
    """Its batch is decoded when it is first wanted. Dropping it frees its slab."""

    @property
    def message(self) -> bytes | Lease | None: ...
    @property
    def file(self) -> Descriptor | None:
        """Of the slab under the message."""
    @property
    def size(self) -> int: ...

@final
class Link:
    slabs: Any
    def __init__(self, worker: int, channel: Channel) -> None: ...
    @property
    def worker(self) -> int: ...
    @property
    def channel(self) -> Channel: ...
    @property
    def unanswered(self) -> deque[tuple[int, Task]]:
        """Each with its generation."""

class Links:
    """A subclass has `_pack`, `_collect_rare`, `_on_exit` and `_on_other_epoch`."""

    _links: list[Link]
    _held: list[Reply]  # while there are any, or `_longest_wait` is set, `collect` calls `_collect_rare`
    _longest_wait: float
    _generation: int
    _least_cost: int
    _least_slab_cost: int
    def __init__(self, cache: Any, decode: Callable[..., Any]) -> None: ...
    def _watch(self, link: Link, pidfd: Descriptor | None) -> None: ...
    def _unwatch(self, link: Link, replies: list[Reply]) -> bool:
        """Adds its last replies. False if it wasn't being watched."""
    def _stop_watching(self) -> None: ...
    def _close_files(self) -> None: ...
    def _send(self, worker: int, task: Task, generation: int) -> None: ...
    def submit(self, worker: int, task: Task) -> None: ...
    def wait(self, seconds: float) -> list[Any]: ...
    def wake(self) -> None: ...
    def collect(self, ready: list[Any]) -> list[Reply]: ...
