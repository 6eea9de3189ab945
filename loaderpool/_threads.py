"""Fetching the samples of one batch side by side."""

import itertools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from loaderpool._native.board import Board, Cursor


class _Call:
    def __init__(self, action: Callable[[Cursor], Any]) -> None:
        self.action = action
        self.cancelled = False
        self.value: Any = None
        self.error: BaseException | None = None


class FetchThreads:
    """Daemon threads, unlike an executor's, so that a sample which never returns can't stop an exit."""

    def __init__(self, count: int, board: Board, prepare: Callable[[Cursor], object]) -> None:
        self._calls: SimpleQueue[tuple[_Call, Callable[[_Call], None]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, args=(board, slot, prepare), name="loaderpool-fetch", daemon=True)
            for slot in range(1, count + 1)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self, board: Board, slot: int, prepare: Callable[[Cursor], object]) -> None:
        cursor = Cursor(board, slot)
        prepare(cursor)
        while entry := self._calls.get():
            call, done = entry
            try:
                if not call.cancelled:
                    call.value = call.action(cursor)
            except BaseException as error:
                call.error = error
            cursor.offset = -1
            done(call)
            del entry, call, done

    def run(self, actions: list[Callable[[Cursor], Any]]) -> list[tuple[Any, BaseException | None]]:
        """Each action's result or exception, in order, once all have ended."""
        calls = [_Call(action) for action in actions]
        finished: SimpleQueue[None] = SimpleQueue()
        count = itertools.count(1)

        def done(_: _Call) -> None:
            if next(count) == len(calls):
                finished.put(None)

        try:
            for call in calls:
                self._calls.put((call, done))
            if calls:
                finished.get()
        finally:
            for call in calls:
                call.cancelled = True
        return [(call.value, call.error) for call in calls]

    def close(self) -> None:
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(0.2 / len(self._threads))
