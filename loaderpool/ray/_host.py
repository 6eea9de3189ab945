"""What an actor does: it runs an ordinary worker as its child, and passes messages on without opening them.

The actor has threads of Ray's, so it can't fork. It doesn't load samples itself, because then a crash would take all
knowledge of the sample with it, and a stuck sample would keep it from answering.
"""

import asyncio
import contextlib
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from loaderpool._batch import WorkerSlabs
from loaderpool._errors import explain_limit
from loaderpool._native.descriptor import Descriptor
from loaderpool._pools import Exit, Reading, Shutdown, WorkerProcess
from loaderpool._protocol import Message, Phase, Request, Role
from loaderpool._worker import StoredSpec, store

from ._bundles import LONGEST_HOLD, MOST_BYTES, MOST_WAITING
from ._environment import take_environment

NOT_STARTED: Reading = (Phase.STARTING, (0, 0), 0, [])
_CHECK_EVERY = 0.1  # seconds between looks at the worker, whose own children may keep its socket open
_MOST_FED = 4  # tasks that the worker has. It makes them all, however large they turn out

Bundle = tuple[list[Message], bool]  # answers, whose large bodies are arrays, and whether the call owes more


class Stored(NamedTuple):
    """Where the other actors of a node find its copy of the dataset."""

    path: str
    identity: tuple[int, int]
    sizes: list[int]


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


class _Shutdown(Shutdown):
    """Only the training process knows the samples' names, and its log is the one that the user reads."""

    stopped: tuple[Reading, bool] | None = None

    def _report(self, process: WorkerProcess, overdue: bool) -> None:
        self.stopped = process.board.read(), overdue


class Host:
    """Each coroutine is a call from the training process. Ray may run them in any order."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._process: WorkerProcess | None = None
        self._processes: list[WorkerProcess] = []
        self._shutdown = _Shutdown(self._processes, self._stop_reading, lambda ended: None)
        self._slabs = WorkerSlabs()
        self._early: dict[int, tuple[Message, asyncio.Future[Message | None]]] = {}  # by position
        self._position = 0
        self._unfed: deque[tuple[Message, asyncio.Future[Message | None]]] = deque()
        self._oldest_wanted = 0  # generation
        self._waiting = 0  # bytes of the answers that no call has taken
        self._part_is_full = self._loop.create_future()
        self._unanswered: deque[tuple[tuple[int, int], asyncio.Future[Message | None]]] = deque()
        self._owed: dict[int, deque[asyncio.Future[Message | None]]] = {}  # by each call's first position
        self._hung_up = asyncio.Event()
        self._error: Exception | None = None

    async def fetch_dataset(self, neighbours: list[Stored], boxed: list[Any]) -> Stored:
        """The reference comes in a list, or Ray would fetch its object for every actor."""
        for neighbour in neighbours:
            with contextlib.suppress(OSError):  # it has ended, or runs in another container
                status = os.stat(neighbour.path)
                if (status.st_dev, status.st_ino) == neighbour.identity:
                    self._dataset = Descriptor(os.open(neighbour.path, os.O_RDONLY))
                    self._sizes = neighbour.sizes
                    break
        else:
            pieces = await boxed[0]
            self._dataset, self._sizes = await asyncio.to_thread(store, pieces), [piece.size for piece in pieces]
        return Stored(f"/proc/{os.getpid()}/fd/{self._dataset.fd}", _identity(self._dataset.fd), self._sizes)

    async def start(self, worker: int, role: Role, environment: dict[str, str]) -> int:
        take_environment(environment)
        process, spec = WorkerProcess(worker, role, deque()), StoredSpec.of(worker, role, self._dataset, self._sizes)
        self._processes.append(process)
        rays_main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            # It would import the main module.
            self._shutdown.exclusively(lambda: process.start(multiprocessing.get_context("spawn"), spec, None))
        finally:
            sys.modules["__main__"] = rays_main
        self._process = process
        self._loop.add_reader(process.channel.socket.fd, self._on_ready, self._read, process)
        self._pass_on()
        return process.pid

    async def relay(self, position: int, messages: list[Message]) -> Bundle:
        """Returns the answers to the tasks among them, but for those that the worker abandons or doesn't live to do."""
        self._owed[position] = deque(self._loop.create_future() for _ in messages)
        self._early.update(enumerate(zip(messages, self._owed[position]), position))
        self._pass_on()
        return await self.gather(position)

    async def gather(self, position: int) -> Bundle:
        """The next answers that a `relay` owes: all, unless they turn out too large or too slow for one bundle."""
        owed, answers, size, deadline = self._owed[position], list[Message](), 0, 0.0
        while owed and size < MOST_BYTES:
            if not owed[0].done():
                if answers:  # waking for each answer would cost more than a tiny batch does
                    left, either = deadline - self._loop.time(), [owed[-1], self._part_is_full]
                    await asyncio.wait(either, timeout=left, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.wait([owed[0]])
                if not owed[0].done():
                    break
            if (answer := owed.popleft().result()) is not None:
                deadline = deadline or self._loop.time() + LONGEST_HOLD
                answers.append(answer)
                size += len(answer.body)
                was_full, self._waiting = self._waiting >= MOST_WAITING, self._waiting - len(answer.body)
                if was_full:
                    self._pass_on()
        if not owed:
            del self._owed[position]
        return answers, bool(owed)

    def _pass_on(self) -> None:
        if self._hung_up.is_set():
            return self._give_up()
        if (process := self._process) is None:
            return
        while self._position in self._early:
            message, answer = self._early.pop(self._position)
            self._position += 1
            if message.kind == Request.ABANDON:
                process.board.abandon_before(message.generation)
                self._oldest_wanted = message.generation
                answer.set_result(None)
            else:
                self._unfed.append((message, answer))
        while self._unfed and self._may_feed():
            message, answer = self._unfed.popleft()
            process.channel.send(message)
            if message.kind == Request.TASK:
                self._unanswered.append(((message.generation, message.number), answer))
            else:
                answer.set_result(None)
        if process.channel.backlog:
            self._loop.add_writer(process.channel.socket.fd, self._on_ready, self._flush, process)

    def _may_feed(self) -> bool:
        """Abandoned tasks don't count, since they get no answer."""
        is_busy = len(self._unanswered) >= _MOST_FED and self._unanswered[-_MOST_FED][0][0] >= self._oldest_wanted
        return not is_busy and self._waiting < MOST_WAITING

    def _give_up(self) -> None:
        for _, answer in *self._unanswered, *self._unfed, *self._early.values():
            answer.set_result(None)
        self._unanswered.clear()
        self._unfed.clear()
        self._early.clear()

    def _on_ready(self, action: Callable[[WorkerProcess], None], process: WorkerProcess) -> None:
        """asyncio would only log an error, and the training process would wait for ever."""
        try:
            action(process)
        except Exception as error:
            explain_limit(error)
            self._error = error
            self._stop_reading()

    def _flush(self, process: WorkerProcess) -> None:
        process.channel.flush()
        if not process.channel.backlog:
            self._loop.remove_writer(process.channel.socket.fd)

    def _read(self, process: WorkerProcess, last: bool = False) -> None:
        for answer in process.channel.receive(drain=last):
            self._slabs.receive(answer)
            if answer.descriptor is not None:  # the slab is free again once Ray has copied the array into its store
                answer.body, answer.descriptor = np.frombuffer(answer.body, np.uint8), None
            while (oldest := self._unanswered.popleft())[0] != (answer.generation, answer.number):
                oldest[1].set_result(None)
            oldest[1].set_result(answer)
            self._waiting += len(answer.body)
        if self._waiting >= MOST_BYTES:
            self._part_is_full.set_result(None)
            self._part_is_full = self._loop.create_future()
        if last or process.channel.ended:
            self._stop_reading()
        else:
            self._pass_on()

    def _stop_reading(self) -> None:
        if self._process is not None and not self._hung_up.is_set():
            self._loop.remove_reader(self._process.channel.socket.fd)
            self._loop.remove_writer(self._process.channel.socket.fd)
        self._hung_up.set()
        self._give_up()

    async def wait_for_exit(self) -> tuple[Exit, Reading]:
        assert self._process is not None
        while not self._hung_up.is_set():
            if self._process.exited():
                self._on_ready(partial(self._read, last=True), self._process)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._hung_up.wait(), _CHECK_EVERY)
        if self._error is not None:
            raise self._error
        return self._process.describe_exit(), self._process.board.read()

    async def read_board(self) -> Reading:
        return NOT_STARTED if self._process is None else self._process.board.read()

    async def stack(self, insist: bool) -> str:
        return "" if self._process is None else self._process.ask_for_stack(insist)

    async def stop(self) -> tuple[Reading, bool] | None:
        """As a local pool ends its workers. Returns what `_Shutdown` has to report."""
        self._shutdown.run(wait=True)
        return self._shutdown.stopped
