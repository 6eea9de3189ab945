"""One worker's actor as the training process sees it, from asking for it to its end. It runs on the pool's thread."""

import asyncio
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from loaderpool._errors import add_note, batch_of, ignoring
from loaderpool._native.link import Link
from loaderpool._native.memory import Copy
from loaderpool._pools import Exit, Reading, WorkerStatus, log_stopped, shutdown
from loaderpool._protocol import Message, Outcome, Request, Role

from ._backlog import Backlog, Counted
from ._bundles import BundleSize
from ._host import NOT_STARTED, Bundle, Stored
from ._shell import make_shell

_CALLS_AHEAD = 2  # one for the worker to work on, and one on its way
_STOP_MARGIN = 2.0  # seconds beyond the grace, for the signals that follow it and for the network


def check_connected() -> None:
    """Without a connection, a call of Ray's would start a new cluster."""
    if not ray.is_initialized():
        raise ConnectionError("ray.shutdown() was called while this loader had workers on the cluster.")


@dataclass
class Node:
    """What one pool's actors on a node have in common."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # to fetch the dataset, so that only the first does
    copies: list[Stored] = field(default_factory=list)
    accident: object = field(default_factory=object)  # stands for the loss of the actors that it has now


@dataclass
class Shared:
    """What all of a pool's actors have in common."""

    make_actor: Callable[[], Any]
    dataset: Any  # its reference in Ray's store
    environment: dict[str, str]
    deliver: Callable[["Actor", Message | Counted | Exception | Exit], None]
    bundle: BundleSize = field(default_factory=BundleSize)
    nodes: defaultdict[str, Node] = field(default_factory=lambda: defaultdict(Node))


class Actor:
    """Delivers the worker's answers in order, then last of all its Exit, or the error that keeps it from working."""

    def __init__(self, link: Link, role: Role, shared: Shared) -> None:
        self.link, self._role, self._shared = link, role, shared
        self.exit: Exit | None = None
        self.node = ""
        self.pid = 0
        self._handle: Any = None
        self._reading = NOT_STARTED
        self._steps = 0  # of its start, and its answers
        self._activity: str | None = "waiting for the cluster to start it"
        self._outbox: list[Message] = []
        self._backlog = Backlog()
        self._last_kind = Request.BEGIN
        self._sent = self._calls = 0  # messages so far, and calls that haven't returned
        self._answers: asyncio.Queue[tuple[int, Future[Bundle]] | None] = asyncio.Queue()  # None after the last
        self._life: asyncio.Task[None] | None = None
        self._look: asyncio.Task[None] | None = None

    def status(self) -> WorkerStatus:
        """As last seen. It may be called on any thread."""
        seen = self._role, self._reading, self.link.unanswered
        status = WorkerStatus.of(self.link.worker, self.pid, *seen, node=self.node)
        return replace(status, steps=status.steps + self._steps, activity=self._activity or status.activity)

    def _ask(self, method: str, *arguments: Any) -> "Future[Any]":
        check_connected()
        return self._handle.call.remote(method, *arguments).future()  # type: ignore[no-any-return]

    def _call(self, method: str, *arguments: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(self._ask(method, *arguments))

    def start(self) -> None:
        self._handle = self._shared.make_actor()
        self._life = asyncio.create_task(self._live())

    def send(self, message: Message) -> None:
        # Calls with abandoned tasks return only once a later task is answered, so an epoch's first mustn't wait.
        is_task, follows_task = message.kind == Request.TASK, self._last_kind == Request.TASK
        self._last_kind = message.kind
        self._outbox.append(message)
        self._send_if_due(not (is_task and follows_task))

    def _send_if_due(self, at_once: bool = False) -> None:
        """Tasks gather only while the worker has others."""
        at_once = at_once or self._calls < _CALLS_AHEAD or len(self._outbox) >= self._shared.bundle.tasks
        if at_once and self._outbox and self._handle is not None:
            messages, self._outbox = self._outbox, []
            self._answers.put_nowait((self._sent, self._ask("relay", self._sent, messages)))
            self._sent, self._calls = self._sent + len(messages), self._calls + 1

    async def _live(self) -> None:
        node, accident, end = None, None, Exit()
        try:
            check_connected()
            node_id, host, version = await self._handle.describe.remote()
            self.node, node = f"node {node_id[:8]} at {host}", self._shared.nodes[node_id]
            accident = node.accident
            if version != (ours := make_shell().version()):  # type: ignore[attr-defined]
                raise ImportError(f"This process has {ours}, but {self.node} has {version}. Install the same there.")
            await self._start_worker(node)
            end = await self._serve()
        except ray.exceptions.RayTaskError as error:  # of the host's own, such as a limit of its machine
            add_note(cause := error.as_instanceof_cause(), f"This happened on {self.node}.")
            return self._end(cause)
        except (ray.exceptions.ActorUnschedulableError, ray.exceptions.RuntimeEnvSetupError) as error:
            return self._end(RuntimeError(f"Ray can't start a worker with this RayCluster's options: {error}"))
        except ray.exceptions.RayError as error:
            if node is not None and node.accident is accident:
                node.accident = object()
            end = Exit(lost=f"Ray says: {str(error).strip()}", accident=accident)
            self._lose_sight()
        except Exception as error:
            return self._end(error)
        self._end(end)

    async def _start_worker(self, node: Node) -> None:
        self._step("while its node fetches the dataset")
        async with node.turn:
            node.copies.append(await self._call("fetch_dataset", node.copies, [self._shared.dataset]))
        self._step(None)
        self.pid = await self._call("start", self.link.worker, self._role, self._shared.environment)

    def _step(self, activity: str | None) -> None:
        self._steps, self._activity = self._steps + 1, activity

    async def _serve(self) -> Exit:
        tasks = asyncio.create_task(self._await_exit()), asyncio.create_task(self._receive())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for error in [error for task in done if (error := task.exception())]:
                raise error
            return tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()

    async def _await_exit(self) -> Exit:
        """The news of it may overtake the worker's last batches."""
        report: tuple[Exit, Reading] = await self._call("wait_for_exit")
        end, self._reading = report
        self._answers.put_nowait(None)
        return end

    async def _receive(self) -> None:
        while call := await self._answers.get():
            while call:  # which leaves no variable that holds Ray's store during the wait above
                call = await self._receive_one(*call)

    async def _receive_one(self, position: int, bundle: "Future[Bundle]") -> "tuple[int, Future[Bundle]] | None":
        """Returns the call for the rest, if there is any."""
        answers, more = await asyncio.wrap_future(bundle)
        if more:
            await self._backlog.room()
        rest = (position, self._ask("gather", position)) if more and self._handle is not None else None
        self._calls -= not more
        self._send_if_due()
        for answer in answers if self._handle is not None else ():  # nothing may follow its end
            self._steps += 1
            if not isinstance(answer.body, bytes):
                answer.body = Copy(answer.body)
            self._shared.deliver(self, self._backlog.add(answer) if more and answer.kind == Outcome.BATCH else answer)
        return rest

    def _lose_sight(self) -> None:
        """Its board is gone, and so may be batches that it had finished."""
        if self.pid:
            owed = [batch_of(task.names) for _, task in list(self.link.unanswered)]
            self._reading, self._activity = NOT_STARTED, f"before it had delivered {owed[0]}" if owed else "while idle"

    def _end(self, end: Exception | Exit) -> None:
        self._kill()
        self._shared.deliver(self, end)

    def _kill(self) -> None:
        handle, self._handle, self._answers = self._handle, None, asyncio.Queue()
        if self._look is not None:
            self._look.cancel()
        if handle is not None and ray.is_initialized():
            ray.kill(handle)  # the worker's lifeline breaks with it

    async def look(self) -> None:
        """Brings `status` up to date. An actor that doesn't answer isn't asked again."""
        self._backlog.is_awaited = True
        if self._handle is not None and self.pid:
            if self._look is None or self._look.done():
                self._look = asyncio.create_task(self._read_board())
            await asyncio.wait([self._look])

    async def _read_board(self) -> None:
        with ignoring(ray.exceptions.RayError, ConnectionError):
            self._reading = await self._call("read_board")

    async def stack(self, insist: bool) -> str:
        with ignoring(ray.exceptions.RayError, ConnectionError):
            return str(await self._call("stack", insist)) if self._handle is not None and self.pid else ""
        return ""

    def _cancel(self) -> bool:
        life, self._life = self._life, None  # its traceback will hold a bundle, and so a part of Ray's store
        return life is not None and life.cancel()

    def kill(self) -> None:
        if self._cancel():
            self._end(Exit(signal=signal.SIGKILL))

    async def stop(self) -> None:
        """A running sample may finish, within the grace."""
        self._cancel()
        try:
            if self._handle is not None and self.pid and ray.is_initialized():
                with ignoring(ray.exceptions.RayError, asyncio.TimeoutError):
                    if stopped := await asyncio.wait_for(self._call("stop"), shutdown.GRACE + _STOP_MARGIN):
                        self._reading, overdue = stopped
                        log_stopped(self.status(), overdue)
        finally:
            self._kill()
