"""What an epoch does about dead workers, stalls and failing samples."""

import logging
import time
from collections.abc import Sequence
from signal import SIGKILL
from typing import Any

from loaderpool._errors import add_note
from loaderpool._messages import Scene, activity, clean_index, show
from loaderpool._plan import Plan
from loaderpool._pool import ProcessPool
from loaderpool._process import wait_for_exit
from loaderpool._protocol import Begin, Kind, Stage, Task
from loaderpool._reply import Reply
from loaderpool._scheduler import Scheduler
from loaderpool._stats import Record

log = logging.getLogger("loaderpool")

STALL_SECONDS = 60.0
_DEATH_WAIT = 1.0
_EXIT_WAIT = 0.5  # how long after its socket closes a worker may take to exit


def indices_of(task: Task, plan: Plan) -> Sequence[Any] | None:
    """What to call a task's samples. A Feed's are their places; a stream's have no names."""
    if plan.job.kind is Kind.STREAM:
        return None
    if isinstance(task.keys, Reply):
        return range(task.place, task.place + task.keys.samples)
    return task.keys if plan.job.batched else [task.keys]


def account_skips(task: Task, reply: Reply, plan: Plan, record: Record) -> BaseException | None:
    """Logs the samples that a batch lacks, or returns the error to raise in its place."""
    skipped = sorted({**(task.omit or {}), **(reply.notes.skipped if reply.notes else {})}.items())
    room = plan.max_skips - len(record.skipped)
    if not reply.samples:
        add_note(skipped[0][1], "Every sample of the batch failed, and max_skips never leaves out a whole batch.")
        return skipped[0][1]
    if len(skipped) > room:
        add_note(skipped[room][1], f"That is one more failed sample than max_skips={plan.max_skips} allows an epoch.")
        return skipped[room][1]
    indices = indices_of(task, plan)
    assert indices is not None
    for offset, error in skipped:
        record.skipped.append(index := clean_index(indices[offset]))
        log.warning("Skipped sample %s: %s: %s", show(index), type(error).__name__, str(error).partition("\n")[0])
    return None


class Supervisor:
    """Turns a death or a stall into an error, or into a new worker that does the lost work again."""

    def __init__(
        self, pool: ProcessPool, plan: Plan, scheduler: Scheduler, begins: list[Begin], record: Record
    ) -> None:
        self._pool = pool
        self._plan = plan
        self._scheduler = scheduler
        self._begins = begins
        self._record = record
        self._timed_out: dict[int, tuple[Exception, Task | None, int | None]] = {}
        self._stall_logged = False
        self._watching: object = None
        self._stuck_for = 0.0

    def _is_feeder(self, worker: int) -> bool:
        return worker == self._plan.job.makers

    def _scene(self, worker: int, stack: str) -> tuple[Scene, Task | None, int | None]:
        """Also the task that the worker was on, and the offset of the sample if there is exactly one."""
        process = self._pool.processes[worker]
        board, suspects = process.board, process.board.suspects()
        stage, task, indices = board.stage, None, None
        if Stage.FETCH <= stage <= Stage.PICKLE and not self._is_feeder(worker):
            mine = self._scheduler.unanswered(worker)
            task = next((t for t in mine if (self._pool.generation, t.number) == board.task), None)
            indices = None if task is None else indices_of(task, self._plan)
        offset = suspects[0] if indices is not None and len(suspects) == 1 else None
        doing = activity(stage, indices, offset)
        if self._is_feeder(worker):
            doing = f"{doing} (it is the Feed's feeder)"
        elif task is None and Stage.FETCH <= stage <= Stage.PICKLE and self._plan.job.kind is not Kind.STREAM:
            doing = "on a batch that was no longer needed"
        index = None if indices is None or offset is None else clean_index(indices[offset])
        return Scene(worker, process.pid, stage, doing, index, stack), task, offset

    def _may_restart(self, worker: int) -> bool:
        return self._record.restarts + len(self._timed_out) < self._plan.max_restarts and not self._is_feeder(worker)

    def _give_up(self, error: Exception, worker: int) -> Exception:
        if self._plan.max_restarts and not self._is_feeder(worker):
            add_note(error, f"This epoch has used up max_restarts={self._plan.max_restarts}.")
        return error

    def on_death(self, worker: int) -> None:
        process = self._pool.processes[worker]
        # A worker that has hung up and lives on has had its socket closed under it.
        lost_socket = bool(wait_for_exit([process], time.monotonic() + _EXIT_WAIT)) and not process.board.signal
        if worker in self._timed_out:
            error, task, offset = self._timed_out.pop(worker)
        else:
            scene, task, offset = self._scene(worker, process.last_words())
            error = scene.death(*process.status(), lost_socket or process.board.lost_socket)
            if not self._may_restart(worker):
                process.send_signal(SIGKILL)
                raise self._give_up(error, worker)
        if not self._pool.kill(worker):
            raise error
        self._record.restarts += 1
        log.warning(
            "%s Replacing the worker (restart %d of max_restarts=%d).",
            str(error).partition("\n")[0],
            self._record.restarts,
            self._plan.max_restarts,
        )
        if task is not None and self._plan.max_skips:
            _blame(task, offset, error)
        self._pool.replace(worker, self._plan.job, self._begins[worker])
        for task in self._scheduler.unanswered(worker):
            self._pool.submit(worker, task)
        self.reset_clock()

    def reset_clock(self) -> None:
        self._watching, self._stuck_for = None, 0.0

    def on_wait(self, seconds: float, pinning: bool) -> float:
        """Counts time that the loop has waited for one worker on one task. Returns how long it may still wait."""
        worker = self._scheduler.awaited()
        worker = len(self._pool.processes) - 1 if worker is None else worker
        process = self._pool.processes[worker]
        watching = worker, process.board.task
        if self._watching is not None and watching != self._watching:
            self._stuck_for = 0.0
        self._watching = watching
        self._stuck_for += seconds
        limit = self._plan.timeout or (float("inf") if self._stall_logged else STALL_SECONDS)
        if worker in self._timed_out and self._stuck_for >= limit + _DEATH_WAIT:
            raise self._timed_out[worker][0]  # its death would have come through the pinning thread
        if self._stuck_for < limit or worker in self._timed_out:
            return max(limit - self._stuck_for, 0.001)
        scene, task, offset = self._scene(worker, process.ask_for_stack())
        hint = "The thread that pins batches is busy, and may be what is stuck." if pinning else ""
        if not self._plan.timeout:
            self._stall_logged = True
            log.warning("%s", f"{scene.stall(self._stuck_for)}\n{hint}".rstrip())
            return float("inf")
        error = scene.timeout(self._plan.timeout)
        if hint:
            add_note(error, hint)
        if not (self._may_restart(worker) and self._pool.kill(worker)):
            raise self._give_up(error, worker)
        self._timed_out[worker] = error, task, offset
        return limit


def _blame(task: Task, offset: int | None, error: Exception) -> None:
    """One death may be chance, such as the out-of-memory killer's choice. Two at one sample are not."""
    if offset is None:
        task.probe = True
    elif offset in task.kills:
        task.omit = {**(task.omit or {}), offset: error}
    else:
        task.kills += (offset,)
