"""What an epoch does about dead workers, stalls and failing samples.

A replaced worker's batches are made again. A sample is skipped if it raises, or twice kills its worker or times out.
Where the culprit isn't known, as in `__getitems__` or a `collate_fn`, the batch is retried one sample at a time.
"""

import time
from collections.abc import Callable, Container

from loaderpool._compat import file_noted, note_file
from loaderpool._errors import add_note, clean_index, log_warning, show, summary
from loaderpool._pools import Pool, WorkerStatus
from loaderpool._protocol import EpochStart, Outcome, Reply, Task, WorkerSpec, discard

from . import diagnosis
from .stats import Counters

STALL_SECONDS = 60.0
_DEATH_WAIT = 1.0
_KILL_WAIT = 5.0


class Supervisor:
    """Turns a death or a stall into an error, or into a new worker that does the lost work again."""

    def __init__(
        self,
        pool: Pool,
        specs: list[WorkerSpec],
        start_for: Callable[[int], EpochStart],
        counters: Counters,
        note_failure: Callable[[Task, Exception], None],
    ) -> None:
        self._note_failure = note_failure
        self._pool = pool
        self._specs = specs
        self._options = specs[0].options
        self._start_for = start_for
        self._counters = counters
        self._timed_out: dict[int, tuple[Exception, WorkerStatus]] = {}
        self._accidents: set[object] = set()
        self._stall_logged = False
        self._watching: object = None
        self._stuck_for = 0.0

    def _may_restart(self, worker: int, error: Exception, counted: bool = False) -> bool:
        allowed = self._options.max_restarts if worker < self._options.makers else 0  # a helper's work can't be redone
        if allowed and not counted and self._counters.restarts + len(self._timed_out) >= allowed:
            add_note(error, f"This epoch has used up max_restarts={allowed}.")
            return False
        return allowed > 0

    def _kill(self, status: WorkerStatus, error: Exception, restart: bool) -> None:
        """Raises `error` unless the worker can be replaced."""
        note_file(error, self._specs[0].dataset, status.index)
        dead = self._pool.kill(status.worker, _KILL_WAIT if restart else 0)
        if not (dead and restart):
            if status.task is not None:
                self._note_failure(status.task, error)
            raise error

    def on_death(self, worker: int, unwanted: Container[Task | None]) -> None:
        """A death in one of the `unwanted` tasks is no concern of this epoch's."""
        accident = None
        if worker in self._timed_out:
            (error, status), restart = self._timed_out.pop(worker), True
        else:
            exit, status = self._pool.exit_of(worker), self._pool.inspect(worker)
            if status.task in unwanted:
                return self._replace(worker)
            error, accident = diagnosis.death(status, exit), exit.accident
            restart = self._may_restart(worker, error, counted=accident in self._accidents)
        self._kill(status, error, restart)
        self._counters.restarts += accident not in self._accidents
        self._accidents |= {accident} - {None}
        log_warning(
            "%s Replacing the worker (restart %d of max_restarts=%d).",
            *(str(error).partition("\n")[0], self._counters.restarts, self._options.max_restarts),
        )
        if status.task is not None and self._options.max_skips:
            _blame(status.task, status.offset, error)
        self._replace(worker)

    def _replace(self, worker: int) -> None:
        self._pool.replace(self._specs[worker], self._start_for(worker))
        self.reset_clock()

    def reset_clock(self) -> None:
        self._watching, self._stuck_for = None, 0.0

    def look(self, awaited: int | None) -> WorkerStatus:
        """The status of the awaited worker, or with None of the helper, whose items are awaited then."""
        return self._pool.inspect(len(self._specs) - 1 if awaited is None else awaited)

    @property
    def _limit(self) -> float:
        return self._options.timeout or (float("inf") if self._stall_logged else STALL_SECONDS)

    def stack_if_overdue(self, seconds: float, status: WorkerStatus) -> str | None:
        """Counts time in which the awaited worker has got nowhere."""
        if self._watching not in (None, (status.worker, status.steps)):
            self._stuck_for = 0.0
        self._watching = status.worker, status.steps
        self._stuck_for += seconds
        if self._stuck_for < self._limit or status.worker in self._timed_out:
            return None
        return self._pool.stack(status.worker, insist=bool(self._options.timeout))

    def on_wait(self, status: WorkerStatus, stack: str | None, hint: str) -> float:
        """Takes what `stack_if_overdue` gave. Returns how long the loop may still wait."""
        worker, timeout, limit = status.worker, self._options.timeout, self._limit
        if worker in self._timed_out and self._stuck_for >= limit + _DEATH_WAIT:
            raise self._timed_out[worker][0]  # its death would have come through the stages' thread
        if stack is None:
            return max(limit - self._stuck_for, 0.001)
        if not timeout:
            self._stall_logged = True
            log_warning("%s", f"{diagnosis.stall(status, self._stuck_for, stack)}\n{hint}".rstrip())
            return float("inf")
        error = diagnosis.timeout(status, timeout, stack)
        if hint:
            add_note(error, hint)
        self._kill(status, error, self._may_restart(worker, error))
        self._timed_out[worker] = error, status
        return limit

    def on_skips(self, task: Task, reply: Reply) -> None:
        """Logs the samples that a batch lacks, or else makes the batch fail."""
        skipped = sorted({**(task.omit or {}), **(reply.notes.skipped if reply.notes else {})}.items())
        allowed = self._options.max_skips
        room = allowed - len(self._counters.skipped)
        if not reply.samples:
            add_note(skipped[0][1], "Every sample of the batch failed, and max_skips never leaves out a whole batch.")
            return reply.fail(skipped[0][1])
        if len(skipped) > room:
            add_note(skipped[room][1], f"That is one more failed sample than max_skips={allowed} allows an epoch.")
            discard(reply)
            return reply.fail(skipped[room][1])
        assert task.names is not None
        for offset, error in skipped:
            self._counters.skipped.append(index := clean_index(task.names[offset]))
            file = f" ({path})" if (path := file_noted(error)) else ""
            log_warning("Skipped sample %s%s: %s", show(index), file, summary(error))


def _blame(task: Task, offset: int | None, error: Exception) -> None:
    """One death may be chance, such as the out-of-memory killer's choice. Two at one sample are not."""
    if offset is None:
        task.one_by_one = True
    elif offset in task.kills:
        task.omit = {**(task.omit or {}), offset: error}
    else:
        task.kills += (offset,)


def wait_for_replies(pool: Pool, count: int, timeout: float) -> list[Reply]:
    """For work outside an epoch, where nothing is tried again."""
    replies: list[Reply] = []
    started = time.monotonic()
    while len(replies) < count:
        for reply in pool.inbox.collect(pool.inbox.wait(0.1)):
            if reply.outcome == Outcome.DIED:
                raise diagnosis.death(pool.inspect(reply.worker), pool.exit_of(reply.worker))
            replies.append(reply)
        if timeout and len(replies) < count and time.monotonic() - started > timeout:
            worker = min({*range(count)} - {reply.worker for reply in replies})
            raise diagnosis.timeout(pool.inspect(worker), timeout, pool.stack(worker, insist=True))
    return replies
