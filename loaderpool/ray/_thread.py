"""The thread that makes all of a pool's calls to Ray.

So the training loop waits for none of them, Ctrl-C interrupts none, and a batch is out of Ray's store when it arrives.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from loaderpool._errors import ignoring
from loaderpool._pools import shutdown

T = TypeVar("T")

_LONGEST_END = 4.0  # seconds beyond the grace


class RayThread:
    """Runs `main(stopping)`, which is to return soon after that event is set. Errors of `soon` go to `on_error`."""

    def __init__(
        self, main: Callable[[asyncio.Event], Coroutine[Any, Any, None]], on_error: Callable[[Exception], None]
    ) -> None:
        self._loop, self._stopping, self._pid = asyncio.SelectorEventLoop(), asyncio.Event(), os.getpid()
        self._on_error = on_error
        self._thread = threading.Thread(target=self._run, args=(main,), name="loaderpool-ray", daemon=True)
        _running.add(self)
        # Registered anew, so that it comes before the hooks with which Ray ends its connection and its nodes.
        atexit.unregister(_end_all)
        atexit.register(_end_all)
        self._thread.start()

    def _run(self, main: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
        try:
            self._loop.run_until_complete(main(self._stopping))
            for task in (left := asyncio.all_tasks(self._loop)):
                task.cancel()
            if left:
                self._loop.run_until_complete(asyncio.wait(left))
        finally:
            self._loop.close()
            del self._on_error
            _running.discard(self)

    def soon(self, action: Callable[..., object], *arguments: Any) -> None:
        with ignoring(RuntimeError):  # the thread has ended
            self._loop.call_soon_threadsafe(self._attempt, action, arguments)

    def _attempt(self, action: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            if not self._stopping.is_set():
                action(*arguments)
        except Exception as error:
            self._on_error(error)

    def result(self, ask: Callable[[], Coroutine[Any, Any, T]], seconds: float) -> T | None:
        """None if it takes longer."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        async def answer() -> None:
            with contextlib.suppress(Exception):
                outcome.set_result(await ask())

        self.soon(lambda: self._loop.create_task(answer()))
        return outcome.result() if concurrent.futures.wait([outcome], seconds).done else None

    def stop(self) -> None:
        if self._pid == os.getpid():
            self.soon(self._stopping.set)

    def join(self, deadline: float | None = None) -> None:
        if self._pid == os.getpid() and self._thread is not threading.current_thread():
            self._thread.join(shutdown.GRACE + _LONGEST_END if deadline is None else deadline - time.monotonic())


_running: set[RayThread] = set()


def _end_all() -> None:
    threads, deadline = list(_running), time.monotonic() + shutdown.GRACE + _LONGEST_END
    for thread in threads:
        thread.stop()
    for thread in threads:
        thread.join(deadline)
