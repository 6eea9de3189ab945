"""What all pools share whose workers are sent their tasks: telling one epoch's replies from another's.

This file is compiled.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from loaderpool._native.link import Link
from loaderpool._protocol import EpochStart, Message, Outcome, Reply, Task, WorkerSpec, discard

from .pool import Inbox, Pool

BUDGET_PER_WORKER = 64 << 20  # in bytes
MOST_GATHERED = 1024  # replies. Each costs at least such a share of the budget


class MessagePool(Pool):
    """Every task and reply carries a generation, which each epoch raises. An early epoch's is one above the current.

    A subclass only carries messages, and starts and ends workers.
    """

    def __init__(self) -> None:
        self._links: list[Link] = []  # by worker
        self._generation = 0
        self._held: list[Reply] = []  # of the current epoch, for the next `collect`
        self._early_starts: Sequence[EpochStart] = ()
        self._early_replies: Sequence[Reply] = ()

    @abstractmethod
    def _start_in_place_of_dead(self, spec: WorkerSpec) -> None:
        """With a new link."""

    @abstractmethod
    def _tell(self, worker: int, start: EpochStart) -> None: ...

    @abstractmethod
    def _send(self, worker: int, message: Message) -> None: ...

    @abstractmethod
    def _abandon_earlier(self, worker: int) -> None:
        """The worker needn't finish the tasks of earlier generations."""

    @abstractmethod
    def _receive(self, ready: list[Any]) -> list[Reply]:
        """Those of any generation."""

    @abstractmethod
    def wait(self, seconds: float) -> list[Any]: ...

    @abstractmethod
    def wake(self) -> None: ...

    @property
    def inbox(self) -> Inbox:
        return self

    def submit(self, worker: int, task: Task) -> None:
        self._send(worker, self._links[worker].message_for(task, self._generation))

    def collect(self, ready: list[Any]) -> list[Reply]:
        replies, self._held = self._held, []
        for reply in self._receive(ready):
            generation = self._generation_of_death(reply) if reply.outcome == Outcome.DIED else reply.generation
            if generation == self._generation:
                replies.append(reply)
            elif generation > self._generation:
                self._early_replies = (*self._early_replies, reply)
            else:
                discard(reply)
        return replies

    def _generation_of_death(self, death: Reply) -> int:
        """A death belongs to the early epoch if the worker had no task of the current one left."""
        owed = list(self._links[death.worker].unanswered)
        return self._generation + (bool(self._early_starts) and all(sent > self._generation for sent, _ in owed))

    def begin(self, starts: Sequence[EpochStart]) -> None:
        self._begin(starts, excused=())

    def discard_early(self, starts: Sequence[EpochStart]) -> list[int]:
        lost = [reply.worker for reply in (*self._early_replies, *self._held) if reply.outcome == Outcome.DIED]
        self._begin(starts, excused=lost)
        return lost

    def _begin(self, starts: Sequence[EpochStart], excused: Sequence[int]) -> None:
        self._generation += 2  # past any early epoch's
        stale = [*self._early_replies, *self._held]
        self._early_starts = self._early_replies = ()
        for reply in stale:
            discard(reply)
        self._start_with([], excused)
        for worker, start in enumerate(starts):
            if start.drops_earlier:
                self._abandon_earlier(worker)
            self._tell(worker, start)

    def _start_with(self, replies: list[Reply], excused: Sequence[int] = ()) -> None:
        """Reports each death again, since a break may have dropped it with the last epoch's other replies."""
        self._held = replies + [link.death() for link in self._links if link.is_dead and link.worker not in excused]
        self.wake()

    def begin_early(self, starts: Sequence[EpochStart], tasks: Sequence[Task]) -> None:
        self._early_starts = starts
        for worker, start in enumerate(starts):
            self._tell(worker, start)
        for task in tasks:
            self._send(task.worker, self._links[task.worker].message_for(task, self._generation + 1))

    def keep_early(self) -> None:
        for reply in self.collect(self.wait(0)):  # which also sets aside all that was finished early
            discard(reply)
        for reply in self._early_replies:
            reply.busy_ns = 0  # that time lies before this epoch
        self._generation += 1
        for worker in range(len(self._early_starts)):
            self._abandon_earlier(worker)
        early, self._early_starts, self._early_replies = self._early_replies, (), ()
        self._start_with([reply for reply in early if reply.outcome != Outcome.DIED])

    def replace(self, spec: WorkerSpec, start: EpochStart) -> None:
        worker, lost = spec.id, list(self._links[spec.id].unanswered)
        self._start_in_place_of_dead(spec)
        for generation, each in enumerate([start, *self._early_starts[worker : worker + 1]], self._generation):
            self._tell(worker, each)
            for task in [task for sent, task in lost if sent == generation]:
                self._send(worker, self._links[worker].message_for(task, generation))

    def _stop_reading(self) -> None:
        self.closed, self._early_replies, self._held = True, (), []
