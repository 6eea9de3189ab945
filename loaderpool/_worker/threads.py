"""Fetching the samples of one batch side by side."""

import itertools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from loaderpool._native.board import Board, Lane
from loaderpool._native.process import add_signal_stack, with_signals_held


class _Call:
    def __init__(self, action: Callable[[Lane], Any]) -> None:
        self.action = action
        self.cancelled = False
        self.value: Any = None
        self.error: BaseException | None = None


class FetchThreads:
    """Daemon threads, unlike an executor's, so that a sample which never returns can't stop an exit."""

    def __init__(self, count: int, board: Board, in_worker: bool) -> None:
        self.count, self._closed = count, False
        self._calls: SimpleQueue[tuple[_Call, Callable[[_Call], None]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, args=(board, slot, in_worker), name="loaderpool-fetch", daemon=True)
            for slot in range(1, count + 1)
        ]
        try:
            with_signals_held(self._start)  # the wait in `Thread.start` isn't safe against a handler's exception
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        for thread in self._threads:
            thread.start()

    def _serve(self, board: Board, slot: int, in_worker: bool) -> None:
        lane = Lane(board, slot)
        if in_worker:
            add_signal_stack()
        while entry := self._calls.get():
            call, done = entry
            try:
                if not call.cancelled:
                    call.value = call.action(lane)
            except BaseException as error:
                call.error = error
            lane.offset = -1
            done(call)
            del entry, call, done

    def run(self, actions: list[Callable[[Lane], Any]]) -> list[tuple[Any, BaseException | None]]:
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
            if self._closed:  # the threads may have left before they saw these calls
                raise RuntimeError("The threads were closed in the middle of a batch.")
            if calls:
                finished.get()
        finally:
            for call in calls:
                call.cancelled = True
        return [(call.value, call.error) for call in calls]

    def close(self) -> None:
        with_signals_held(self._close)  # a Thread's death runs a weak callback, which would lose such an exception

    def _close(self) -> None:
        self._closed, threads, self._threads = True, self._threads, []
        for _ in threads:
            self._calls.put(None)
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(0.2 / len(threads))
