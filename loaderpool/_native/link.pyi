from collections import deque
from collections.abc import Callable
from typing import Any, final

from loaderpool._native.messages import Message
from loaderpool._native.tasks import Reply, Task

@final
class EncodedReply(Reply): ...

class Link:
    def __init__(
        self,
        worker: int,
        encode: Callable[..., Any],
        decode: Callable[..., Any],
        may_lend: Callable[[], bool],
        least_cost: int,
        least_slab_cost: int,
    ) -> None: ...
    @property
    def worker(self) -> int: ...
    @property
    def unanswered(self) -> deque[tuple[int, Task]]: ...
    @property
    def is_dead(self) -> bool: ...
    def message_for(self, task: Task, generation: int) -> Message: ...
    def reply_from(self, answer: Message) -> Reply: ...
    def death(self) -> Reply: ...
