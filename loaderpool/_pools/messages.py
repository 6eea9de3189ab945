"""What all pools share whose workers are sent their tasks: telling one epoch's replies from another's."""

from abc import abstractmethod
from collections.abc import Sequence

from loaderpool._protocol import EpochStart, Outcome, Reply, Task, discard

from .pool import Pool

Sent = tuple[int, Task]  # a task, after its generation


class MessagePool(Pool):
    """Every task and reply carries a generation, which each epoch raises. An early epoch's is one above the current."""

    _generation: int
    _held: list[Reply]  # of the current epoch, for the next `collect`
    _dead: set[int]  # and not yet replaced
    _early_starts: Sequence[EpochStart] = ()
    _early_replies: Sequence[Reply] = ()
    _lost_early: Sequence[int] = ()

    @abstractmethod
    def _tell(self, worker: int, start: EpochStart) -> None: ...

    @abstractmethod
    def _send(self, worker: int, task: Task, generation: int) -> None: ...

    @abstractmethod
    def _abandon_earlier(self, worker: int) -> None:
        """The worker needn't finish the tasks of earlier generations."""

    def begin(self, starts: Sequence[EpochStart]) -> None:
        self._generation += 2  # past any early epoch's
        stale = [*self._early_replies, *self._held]
        self._lost_early = [reply.worker for reply in stale if self._early_starts and reply.outcome == Outcome.DIED]
        self._early_starts = self._early_replies = ()
        for reply in stale:
            discard(reply)
        self._start_with([], self._dead.difference(self._lost_early))
        for worker, start in enumerate(starts):
            if start.drops_earlier:
                self._abandon_earlier(worker)
            self._tell(worker, start)

    def _start_with(self, replies: list[Reply], dead: set[int]) -> None:
        """A death is reported only once, and a break may have dropped that with the last epoch's other replies."""
        self._held = replies + [Reply(worker, Outcome.DIED) for worker in dead]
        self.inbox.wake()

    def begin_early(self, starts: Sequence[EpochStart], tasks: Sequence[Task]) -> None:
        self._early_starts = starts
        for worker, start in enumerate(starts):
            self._tell(worker, start)
        for task in tasks:
            self._send(task.worker, task, self._generation + 1)

    def keep_early(self) -> None:
        for reply in self.inbox.collect(self.inbox.wait(0)):  # which also sets aside all that was finished early
            discard(reply)
        for reply in self._early_replies:
            reply.busy_ns = 0  # that time lies before this epoch
        self._generation += 1
        for worker in range(len(self._early_starts)):
            self._abandon_earlier(worker)
        early, self._early_starts, self._early_replies = self._early_replies, (), ()
        self._start_with([reply for reply in early if reply.outcome != Outcome.DIED], self._dead)

    def lost_early(self) -> list[int]:
        return list(self._lost_early)

    def _on_other_epoch(self, generation: int, reply: Reply) -> None:
        if generation > self._generation:
            self._early_replies = (*self._early_replies, reply)
        else:
            discard(reply)

    def _on_death(self, worker: int, unanswered: list[Sent], replies: list[Reply]) -> None:
        self._dead.add(worker)
        if self._early_starts and all(generation > self._generation for generation, _ in unanswered):
            self._on_other_epoch(self._generation + 1, Reply(worker, Outcome.DIED))
        else:
            replies.append(Reply(worker, Outcome.DIED))

    def _send_again(self, worker: int, start: EpochStart, unanswered: list[Sent]) -> None:
        """To a new worker, all that the one before it had."""
        self._dead.discard(worker)
        for generation, each in enumerate([start, *self._early_starts[worker : worker + 1]], self._generation):
            self._tell(worker, each)
            for task in [task for sent, task in unanswered if sent == generation]:
                self._send(worker, task, generation)
