"""The pool whose workers live on a Ray cluster."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from loaderpool._batch import decode, encode
from loaderpool._errors import add_note, log_warning
from loaderpool._native.link import Link
from loaderpool._native.mailbox import Mailbox
from loaderpool._pools import BUDGET_PER_WORKER, MOST_GATHERED, Exit, MessagePool, WorkerStatus
from loaderpool._protocol import EpochStart, Message, Outcome, Reply, Request, Role, WorkerSpec
from loaderpool._worker import Parcel

from ._actor import Actor, Shared, check_connected
from ._backlog import Counted
from ._environment import environment_for_workers
from ._placement import Placement
from ._room import explain_wait, needs_of
from ._thread import RayThread

_CHECK_EVERY = 0.5  # seconds between looks at the connection, and at the room for workers that wait
_LOOK_WAIT = 0.02  # the longest that the loop waits to hear what a worker is doing
_STACK_WAIT = 2.0
_ALL_AT_ONCE = 1_000_000  # a task is a call that lasts until it is answered, and may come before those ahead of it


class RayPool(MessagePool):
    """Each worker's `Actor` does the talking, on a thread."""

    extra_tasks = 1  # for the one that is on its way. It grows with the bundles

    def __init__(self, shell: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self._shell, self._options = shell, options
        self._needs = needs_of(options)
        self._lacking = ""
        self._actors: list[Actor] = []
        self._arrived = Mailbox()  # each an actor, and what it has delivered
        self._thread: RayThread | None = None
        self._error: Exception | None = None  # that has broken the pool

    def start(self, specs: Sequence[WorkerSpec]) -> None:
        self.budget = specs[0].options.num_workers * BUDGET_PER_WORKER
        self._may_bundle = specs[0].role is Role.INDEXED  # a stream's batch mustn't wait for a later one's items
        self._placement = Placement(self._options, len(specs))
        make_actor = self._shell.options(**self._placement.options, max_concurrency=_ALL_AT_ONCE).remote
        self._parcel = Parcel(specs[0])
        self._shared = Shared(make_actor, ray.put(self._parcel.pack()), environment_for_workers(), self._deliver)
        self._thread = RayThread(self._supervise, partial(self._deliver, None))
        for spec in specs:
            self._launch(spec)

    def _deliver(self, actor: Actor | None, what: Message | Counted | Exception | Exit) -> None:
        if not self.closed:
            self._arrived.put((actor, what))

    def _soon(self, action: Any, *arguments: Any) -> None:
        assert self._thread is not None
        self._thread.soon(self._if_connected, action, arguments)

    def _if_connected(self, action: Any, arguments: tuple[Any, ...]) -> None:
        check_connected()
        action(*arguments)

    def _launch(self, spec: WorkerSpec) -> None:
        worker, cost = spec.id, self.budget // MOST_GATHERED
        actor = Actor(Link(worker, encode, decode, lambda: True, cost, cost), spec.role, self._shared)
        self._actors[worker : worker + 1], self._links[worker : worker + 1] = [actor], [actor.link]
        self._soon(actor.start)

    _start_in_place_of_dead = _launch

    async def _supervise(self, stopping: asyncio.Event) -> None:
        since = time.monotonic()

        def check() -> None:
            nonlocal since
            if not (waiting := sum(not actor.node and actor.exit is None for actor in self._actors)):
                since, self._lacking = time.monotonic(), ""
                return
            self._placement.check()
            if not self._lacking:
                self._lacking = explain_wait(self._needs, len(self._actors), waiting, time.monotonic() - since)
                if self._lacking:
                    log_warning("%s The loader goes on waiting, unless it has a timeout.", self._lacking)

        try:
            while not stopping.is_set():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(stopping.wait(), _CHECK_EVERY)
                self._soon(check)
                if not ray.is_initialized():  # which that call reports, and once is enough
                    await stopping.wait()
        finally:
            await asyncio.gather(*(actor.stop() for actor in self._actors), return_exceptions=True)
            self._shared.dataset = None

    def _tell(self, worker: int, start: EpochStart) -> None:
        self._send(worker, Message(Request.BEGIN, body=self._parcel.pack_start(start)))

    def _abandon_earlier(self, worker: int) -> None:
        self._send(worker, Message(Request.ABANDON, generation=self._generation))

    def _send(self, worker: int, message: Message) -> None:
        self._soon(self._actors[worker].send, message)

    def wait(self, seconds: float) -> list[Any]:
        return self._arrived.wait(seconds)

    def wake(self) -> None:
        self._arrived.wake()

    def _receive(self, ready: list[Any]) -> list[Reply]:
        replies = []
        for actor, what in self._arrived.collect(ready):
            if isinstance(what, Exception):
                self._error = self._error or what
            elif isinstance(what, Exit):
                check_connected()  # or else that is why it has ended
                actor.exit = what
                replies.append(actor.link.death())
            elif isinstance(what, Counted):
                assert what.answer is not None
                replies.append(what.follow(self._read(actor, what.answer)))
            else:
                replies.append(self._read(actor, what))
        if self._error is not None:  # each time, since a break may drop the reply
            replies.append(broken := Reply(0, Outcome.BROKEN))
            broken.generation, broken.value = self._generation, self._error
        return replies

    def _read(self, actor: Actor, answer: Message) -> Reply:
        reply = actor.link.reply_from(answer)
        if reply.value is not None:  # an error, since a batch is still encoded
            add_note(reply.value, f"The worker runs on {actor.node}.")
        elif reply.outcome == Outcome.BATCH and self._may_bundle:
            self._shared.bundle.note(answer.size, answer.busy_ns)
            self.extra_tasks = 3 * self._shared.bundle.tasks - 2  # two bundles at the worker, and one gathering
        return reply

    def inspect(self, worker: int) -> WorkerStatus:
        actor = self._actors[worker]
        if self._thread is not None and actor.exit is None:
            self._thread.result(actor.look, _LOOK_WAIT)
        status = actor.status()
        if self._lacking and not actor.node:
            return replace(status, activity=f"{status.activity}. {self._lacking[:-1]}")
        return status

    def stack(self, worker: int, insist: bool) -> str:
        assert self._thread is not None
        return self._thread.result(partial(self._actors[worker].stack, insist), _STACK_WAIT) or ""

    def exit_of(self, worker: int) -> Exit:
        return self._actors[worker].exit or Exit()

    def kill(self, worker: int, seconds: float) -> bool:
        """Nothing that it still does can reach us, so it is as good as dead."""
        self._soon(self._actors[worker].kill)
        return True

    def close(self, wait: bool = True) -> None:
        self._stop_reading()
        self._error = None
        self._arrived.collect([])
        self.wake()
        if self._thread is not None:
            self._thread.stop()
            if wait:
                self._thread.join()
