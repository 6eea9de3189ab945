from collections.abc import Callable
from typing import Any, final

from loaderpool._native.board import Board
from loaderpool._native.channel import Channel
from loaderpool._native.messages import Message

@final
class TaskRunner:
    def __init__(
        self, board: Board, channel: Channel, slabs: Any, encode: Callable[..., Any], decode: Callable[..., Any]
    ) -> None: ...
    def make(self, request: Message, fetcher: Any) -> Message: ...
    def give_up(self) -> None: ...
    def send(self, answer: Message, fetch_ns: int) -> None: ...
