from typing import Any

from loaderpool._native.board import Board
from loaderpool._native.channel import Channel, Frame

class Answerer:
    """A subclass has `_unpack`, `_encode`, `_on_error`, `_pack_notes`, `_before_cleanup` and `_do_cleanup`."""

    _board: Board
    _channel: Channel
    _slabs: Any
    _fetcher: Any
    _next_cleanup: int  # by time.monotonic_ns()
    def _answer(self, frame: Frame) -> None: ...
