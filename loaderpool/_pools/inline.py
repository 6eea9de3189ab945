"""Loading without workers: each task runs on the calling thread as it is submitted. This file is compiled."""

import os
from collections.abc import Sequence

from loaderpool._compat import import_watch, watch_import
from loaderpool._errors import raise_if_from_handler
from loaderpool._native.board import Board
from loaderpool._native.inline import InlineRunner
from loaderpool._native.mailbox import Mailbox
from loaderpool._protocol import EpochStart, Outcome, Reply, Task, WorkerSpec
from loaderpool._random import generators
from loaderpool._worker import Fetcher, StreamEnded, make_fetcher

from .pool import Pool
from .status import WorkerStatus


class InlinePool(Pool):
    prefetches = False

    def __init__(self) -> None:
        self._mailbox = Mailbox()
        self._fetchers: list[Fetcher] = []

    @property
    def inbox(self) -> Mailbox:
        return self._mailbox

    def start(self, specs: Sequence[WorkerSpec]) -> None:
        self._specs = specs
        self.survives_fork = specs[0].options.threads_per_worker == 1
        self._import_watch = import_watch if watch_import() else None

    def begin(self, starts: Sequence[EpochStart]) -> None:
        self._clear()
        surround = generators.preserved if starts[0].seeds.repeatable else None
        self._runner = InlineRunner(generators.scope, generators.loading, self._import_watch, surround)
        self._fetchers = [make_fetcher(spec, Board(), None) for spec in self._specs]
        for fetcher, start in zip(self._fetchers, starts):
            self._runner.call(fetcher, fetcher.begin, (start,))

    def submit(self, worker: int, task: Task) -> None:
        fetcher = self._fetchers[worker]
        try:
            reply = self._runner.make(worker, task, fetcher)
        except Exception as error:
            if self.closed:  # no reply is delivered any more
                raise_if_from_handler(error)
            reply = Reply(worker, Outcome.ENDED, task.number)
            if not isinstance(error, StreamEnded):
                reply.fail(fetcher.annotate(error))
        if fetcher.notes is not None:
            reply.notes, fetcher.notes = fetcher.notes, None
        self._mailbox.add(reply)

    def inspect(self, worker: int) -> WorkerStatus:
        return WorkerStatus(worker, os.getpid())

    def close(self, wait: bool = True) -> None:
        self.closed = True
        self._clear()

    def _clear(self) -> None:
        for fetcher in self._fetchers:  # kept for the next close(), since a step that is under way may start threads
            fetcher.close()
        self._mailbox.collect([])
