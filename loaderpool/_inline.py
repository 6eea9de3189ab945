"""Loading without workers: each task runs on the calling thread as it is submitted."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from loaderpool import _bridge, _random
from loaderpool._errors import loud
from loaderpool._fetch import Fetcher
from loaderpool._fetch_stream import StreamEnded, make_fetcher
from loaderpool._native.board import Board
from loaderpool._pool import Event, Pool
from loaderpool._process import WorkerProcess
from loaderpool._protocol import BATCH, ENDED, FAILED, Begin, Job, Kind, Task
from loaderpool._reply import Reply

_T = TypeVar("_T")


class InlinePool(Pool):
    def __init__(self) -> None:
        super().__init__()
        self._fetchers: list[Fetcher] = []
        self._keyed = False
        self._replies: deque[Reply] = deque()
        self._signals: SimpleQueue[None] = SimpleQueue()

    def begin(self, job: Job, begins: Sequence[Begin]) -> None:
        self._close_fetchers()
        self._replies.clear()
        self._keyed = begins[0].keys is not None
        self._fetchers = [make_fetcher(job, worker, Board(), None) for worker in range(len(begins))]
        for fetcher, begin in zip(self._fetchers, begins):
            if job.kind is Kind.MAP:  # which runs none of the user's code yet
                fetcher.begin(begin)
                continue
            try:
                self._run(fetcher, fetcher.begin, begin)
            except StopIteration as error:
                raise loud(error) from error

    def _run(self, fetcher: Fetcher, action: Callable[..., _T], *arguments: Any) -> _T:
        outer, _random.scope.source = _random.scope.source, fetcher.rng
        try:
            with _bridge.ImportWatch(fetcher.seed_torch):
                if not self._keyed:
                    return action(*arguments)
                with _random.preserved():
                    return action(*arguments)
        finally:
            _random.scope.source = outer

    def submit(self, worker: int, task: Task) -> None:
        fetcher = self._fetchers[worker]
        keys = task.keys.take() if type(task.keys) is Reply else task.keys
        reply = Reply(worker, BATCH, task.number, 0, 0, None)
        try:
            reply.value = self._run(fetcher, fetcher.load, task.number, task.place, keys, (), False)
            reply.samples, reply.notes = fetcher.samples, fetcher.notes
        except StreamEnded:
            reply.kind = ENDED
        except Exception as error:
            reply.kind, reply.value = FAILED, fetcher.annotate(error)
        self._replies.append(reply)
        if self.stop_reader is not None:
            self.wake()

    def wait(self, seconds: float) -> list[Any]:
        if seconds and not self._replies:
            with contextlib.suppress(Empty):
                self._signals.get(timeout=seconds)
        return []

    def wake(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def collect(self, ready: list[Any]) -> list[Event]:
        return [self._replies.popleft() for _ in range(len(self._replies))]

    def surrender(self) -> list[WorkerProcess]:
        super().surrender()
        self._close_fetchers()
        self._replies.clear()
        return []

    def _close_fetchers(self) -> None:
        fetchers, self._fetchers = self._fetchers, []
        for fetcher in fetchers:
            fetcher.close()
