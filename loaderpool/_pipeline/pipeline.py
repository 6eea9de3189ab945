# cython: nonecheck=True
"""A pool at work on an epoch: it keeps tasks in flight, and gives their batches in turn. This file is compiled.

The first row that applies is its state.

| State     | Known by                | What `next` does                | What follows                              |
|-----------|-------------------------|---------------------------------|-------------------------------------------|
| run out   | `_ended_by` is END      | Gives END                       | Running, after `begin`                    |
| broken    | `_ended_by` is an error | Raises that again               | Nothing. The workers are ending           |
| in a step | `mid_step`              | Refuses                         | Broken, if an exception ends the step     |
| closed    | `pool.closed`           | Refuses                         | Nothing                                   |
| due       | `_due`                  | Gives that batch, or raises     | Running after `hand_over`, or else failed |
| failed    | `_failed`               | Counts it as delivered, goes on | As for running                            |
| running   | None of these           | Takes a step                    | Due, or run out after the last batch      |

A step is any change to the bookkeeping. Waiting and decoding are outside of it, so Ctrl-C there does no harm.
`close` may come in any state, from another thread or a signal handler.
"""

import threading
from collections.abc import Callable
from errno import EBADF
from functools import partial
from time import perf_counter
from typing import Any

from loaderpool._errors import (
    WarnOnce,
    add_note,
    explain_limit,
    from_signal_handler,
    is_closed_descriptor,
    raise_if_from_handler,
)
from loaderpool._native.memory import pid
from loaderpool._native.process import run_pending_handlers, with_signals_held
from loaderpool._native.scheduler import Scheduler
from loaderpool._native.tasks import Reply, Task
from loaderpool._native.totals import Totals
from loaderpool._order import OpenEpoch
from loaderpool._pools import Pool, is_exiting
from loaderpool._protocol import Outcome, WorkerSpec, discard

from .copies import WorkerCopies
from .history import History
from .overlap import EarlyStart
from .stages import Stage, StagesInNext, StageThread
from .stats import Counters
from .supervisor import Supervisor

END = object()  # what `next` gives after the last batch

_AGAIN = "Call iter() on the loader again."
# Waiting is counted in slices, and never as more than a slice, so that Ctrl-Z causes no timeout.
_SLICE = 0.1
# Even with batches in hand, look this often for deaths and for workers that have run out of tasks.
_LOOK_EVERY = 0.001
_NOTHING: list[Any] = []
_BATCH, _FAILED, _ENDED = Outcome.BATCH, Outcome.FAILED, Outcome.ENDED  # C numbers, once compiled


def _is_interruption(error: BaseException) -> bool:
    return not isinstance(error, Exception) or from_signal_handler(error)


class Pipeline:
    def __init__(self, pool: Pool, warn_once: WarnOnce, history: History) -> None:
        self.pool, self._pid = pool, pid()
        self._inbox = pool.inbox  # or, while there is one, the outbox of the stages' thread
        self._warn_once, self._history, self._latest = warn_once, history, history.latest
        self.copies: WorkerCopies | None = None  # of workers that outlast an epoch
        self.mid_step = False  # an exception, such as KeyboardInterrupt, would now leave the bookkeeping half done
        self.answered = False  # the epoch has given a batch, a batch's error or its end
        self.is_current = False  # its epoch is the one that the loader's state is of
        self._ended_by: object = None
        self._due: Task | None = None  # out of the scheduler, and not yet delivered
        self._failed: Task | None = None  # its error has been raised
        self._totals = Totals(0)
        self._stages: StageThread | None = None
        self._epoch: OpenEpoch | None = None
        self._early: EarlyStart | None = None
        self._unwanted: list[Task] = []  # discarded early tasks, which may still be running

    # An epoch's start.

    def begin(
        self,
        epoch: OpenEpoch,
        specs: list[WorkerSpec],
        stages: list[Stage],
        counters: Counters,
        resend: list[Task] | None,
    ) -> None:
        """If the epoch had begun on other workers, `resend` has the tasks that those never delivered."""
        pool, order, options = self.pool, epoch.order, epoch.source.options
        self.end_epoch()
        # The prefetch depth before the pool's `extra_tasks` are added, or 0 if the depth is fixed.
        self._least_depth = options.prefetch if pool.extra_tasks and epoch.any_worker else 0
        self.scheduler = scheduler = Scheduler(
            options.makers,
            options.prefetch if pool.prefetches else 1,
            balanced=epoch.any_worker or not epoch.source.in_order,
            in_order=epoch.source.in_order,
            budget=pool.budget if epoch.any_worker else 0,
            turn=order.turn,
        )
        self._supervisor = Supervisor(
            pool, specs, epoch.start_for, counters, partial(self._history.note_failure, epoch)
        )
        self._history.begin(epoch)
        self._epoch, self._order, self._makers = epoch, order, options.makers
        # These are called for every batch, so they are looked up only once.
        self._order_pull, self._order_delivered, self._pool_submit = order.pull, order.delivered, pool.submit
        self._counters, self._totals = counters, counters.totals
        self._transfer = (
            StagesInNext(stages, counters.transfer) if stages and not pool.prefetches else counters.transfer
        )
        self._slice, self._looked = min(_SLICE, options.timeout or _SLICE), -_SLICE
        # A dataset that is told its epoch may share it between the workers, so none can be told the next one early.
        may_overlap = pool.prefetches and epoch.source.computes_ahead and epoch.start_for(0).dataset_epoch is None
        self._prefetches, self._looks_ahead = pool.prefetches, may_overlap and options.overlap_epochs and resend is None
        self._ended_by, self.answered = None, False
        counters.could_overlap = may_overlap and not options.overlap_epochs
        try:
            self.mid_step = True
            starts, early, self._early = [epoch.start_for(spec.id) for spec in specs], self._early, None
            if early is None:
                pool.begin(starts)
            else:
                self._unwanted = early.keep_or_discard(epoch, specs, starts, scheduler)
            self.retire_idle()
            for number, task in enumerate(resend or ()):
                scheduler.add(task, number % options.makers)
                pool.submit(task.worker, task)
            if stages and pool.prefetches:
                with_signals_held(partial(self._start_stages, stages))
            order.connect(pool.submit)
            if pool.prefetches:
                self._fill()
            self.mid_step = False
            if pool.closed:
                raise self.refusal()
        except BaseException as error:
            self.abort(error)
            raise

    def retire_idle(self) -> None:
        for worker in range(self._makers):
            if self._order.mark_for(worker).ended:
                self.scheduler.retire(worker)

    def forget_early_start(self) -> None:
        """The pool is about to be given other work."""
        self._early, self._unwanted = None, []

    def _start_next_epoch_early(self) -> None:
        assert self._epoch is not None
        self._looks_ahead = False
        self._early = EarlyStart(self.pool, self._epoch.following())

    def preview(
        self,
        is_enough: Callable[[list[Task]], bool],
        is_last: Callable[[Task], bool] | None = None,
        patience: float = 0,
    ) -> list[Task]:
        """Waits for tasks until they are enough, or the order gives no more just now. They stay undelivered.

        Out of order, one worker could run ahead without end, so it gets no task after the one that `is_last`. With
        `patience`, each task but the first is awaited for that many seconds, or as long as those before it took.
        """
        tasks: list[Task] = []
        started, deadline = perf_counter(), 0.0
        try:
            self.mid_step = True
            self._fill()
            self._take_replies(_NOTHING)
            while self.scheduler.undelivered and not is_enough(tasks):
                task = self.scheduler.pop() or (None if deadline else self._wait())
                if task is not None:
                    tasks.append(task)
                    if is_last is not None and is_last(task):
                        self.scheduler.rest(task.worker)
                    self._fill()
                    deadline = patience and perf_counter() + max(patience, perf_counter() - started)
                elif perf_counter() < deadline:
                    self._take_replies(self._wait_for_inbox(self._slice))
                else:
                    break
            self.mid_step = False
            return tasks
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self.scheduler.put_back(tasks)
            self._totals.waited += perf_counter() - started

    # The path of every batch.

    def next(self) -> Any:
        """The due batch, or END. The batch stays due until `hand_over`."""
        started, is_first = self._totals.elapsed(), not self.answered
        try:
            if self._ended_by is END:
                return END
            if self._ended_by is not None or self.mid_step or self.pool.closed:
                raise self.refusal()
            self.mid_step = True
            if self._due is None:
                self._due = self._advance(started)
            return END if self._due is None else self._open(self._due)
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self._totals.waited += self._totals.elapsed() - started
            if is_first:
                self._totals.first_wait = self._totals.waited

    def _advance(self, now: float) -> Task | None:
        """Takes the next finished task, and sends others in its place. None at the epoch's end."""
        if self._failed is not None:
            self._order_delivered(self._failed, self._failed.reply.notes)
            self._failed = None
        if not self._prefetches:
            self._fill()
            self._take_replies(_NOTHING)
        elif now - self._looked > _LOOK_EVERY:
            self._looked = now
            self._take_replies(self._inbox.wait(0))
        while True:
            task = self.scheduler.pop() or self._wait()
            if task is None:
                self._finish()
                return None
            if task.reply.outcome != _ENDED:
                break
            self._order.ended(task, task.reply.notes)
        if self._prefetches:
            self._fill()
        if task.reply.notes is not None or task.omit is not None:
            self._read_notes(task, task.reply)
        return task

    def _fill(self) -> None:
        """Sends as many tasks as the scheduler has room for."""
        if self._least_depth:
            self.scheduler.set_depth(self._least_depth + self.pool.extra_tasks)
        worker = self.scheduler.pick()
        while worker >= 0:
            started = self._totals.elapsed()
            task = self._order_pull()
            self._totals.sampling += self._totals.elapsed() - started
            if task is None:
                if self._looks_ahead and self._order.exhausted:
                    self._start_next_epoch_early()
                return
            self.scheduler.add(task, worker)
            self._pool_submit(worker, task)
            worker = self.scheduler.pick()

    def _wait(self) -> Task | None:
        """Waits for the next task that can be delivered. None if there will be no more."""
        seconds, counted, is_first = self._slice, self._totals.elapsed(), True
        while True:
            self.scheduler.widen_window()
            self._fill()
            if not self.scheduler.undelivered and self._order.exhausted:
                return None
            self._take_replies(self._wait_for_inbox(seconds))
            self._looked = self._totals.elapsed()
            task = self.scheduler.pop()
            if task is not None:
                return task
            if self._looked - counted >= seconds:
                seconds, is_first = self._on_slow(self._looked - counted, is_first), False
                counted = self._totals.elapsed()

    def _wait_for_inbox(self, seconds: float) -> list[Any]:
        self.mid_step = False
        try:
            ready = self._inbox.wait(seconds)
        except OSError as error:  # ours, or one that a signal handler raised
            self.mid_step = error.errno == EBADF
            raise
        self.mid_step = True
        return ready

    def _take_replies(self, ready: list[Any]) -> None:
        """Gives each reply that has come to its task."""
        if self.pool.closed:  # a stream that was closed under its reader seems to have ended
            raise self.refusal()
        for reply in self._inbox.collect(ready):
            if reply.worker >= self._makers or reply.outcome not in (_BATCH, _FAILED, _ENDED):
                self._on_other(reply)
                continue
            if reply.outcome == _ENDED:
                self.scheduler.retire(reply.worker)
            if reply.busy_ns:
                self._totals.add_time(reply)
            self.scheduler.finish(reply)

    def _open(self, task: Task) -> Any:
        reply = task.reply
        self.mid_step = False  # unpickling can be long, and can be done again
        try:
            if self._transfer is None or reply.outcome != _BATCH:
                value = reply.open()
            else:
                value = self._transfer.deliver(reply, self.scheduler.following())
        except Exception as error:
            raise_if_from_handler(error)
            reply.fail(error)
            value = error
        self.answered = True
        if reply.outcome == _BATCH:
            return value
        # It counts as delivered only if the loop goes on, so a state saved on the way out retries it.
        self._due, self._failed, reply.value = None, task, None
        if self._epoch is not None:
            self._history.note_failure(self._epoch, task, value)
        raise value

    def hand_over(self) -> None:
        """Counts the due batch as delivered. Only compiled code may run after that, until the loop has the batch.

        So a signal handler that takes a state, or raises, never sees a position that is past a batch the loop lacks.
        """
        run_pending_handlers()
        task = self._due
        if task is None:  # it has been closed meanwhile
            raise self.refusal()
        reply = task.reply
        self.mid_step = True
        try:
            self._order_delivered(task, reply.notes)
        except BaseException as error:
            self._on_error(error)
            raise
        self._due, reply.value = None, None
        self._totals.batches += 1
        self._totals.samples += reply.samples
        self._latest[0], self._latest[1] = self._epoch, task
        if isinstance(task.indices, Reply):  # a Feed's items, which would hold their shared memory
            task.indices = None
        self.mid_step = False

    # What is rare within an epoch.

    def _on_other(self, reply: Reply) -> None:
        if reply.outcome == Outcome.DIED:
            self._supervisor.on_death(reply.worker, self._unwanted)
        elif reply.outcome == Outcome.BROKEN:
            raise reply.open()
        else:
            self._order.receive(reply)
            for message in reply.notes.warnings if reply.notes else ():
                self._warn_once(message)

    def _on_slow(self, seconds: float, first: bool) -> float:
        if first:
            self._supervisor.reset_clock()
        stage = self._stages and self._stages.busy_with
        hint = f"The thread that {stage.work} is busy, and may be what is stuck." if stage else ""
        self.mid_step = False  # a look and a stack are waits too, and Ctrl-C in a wait leaves the iterator usable
        status = self._supervisor.look(self.scheduler.awaited())
        stack = self._supervisor.stack_if_overdue(min(seconds, 2 * _SLICE), status)
        self.mid_step = True
        return min(_SLICE, self._supervisor.on_wait(status, stack, hint))

    def _on_error(self, error: BaseException) -> None:
        if self.mid_step or self._comes_of_closing(error):
            self.abort(error)

    def _comes_of_closing(self, error: BaseException) -> bool:
        """Whether another thread, or a signal handler, closed the pool under us."""
        return self.pool.closed and self._ended_by is None and not _is_interruption(error)

    def _read_notes(self, task: Task, reply: Reply) -> None:
        if (notes := reply.notes) is not None:
            self._counters.note(notes, task.names)
            for message in notes.warnings:
                self._warn_once(message)
        if reply.outcome == Outcome.BATCH and (task.omit or (notes is not None and notes.skipped)):
            self._supervisor.on_skips(task, reply)

    # The end of an epoch, and of the workers.

    @property
    def is_foreign(self) -> bool:
        """Whether this is a forked child, in which the parent's workers and threads are of no use."""
        return self._pid != pid() and not (self.pool.survives_fork and self._stages is None)

    @property
    def reusable(self) -> bool:
        return self._pid == pid() and not self.pool.closed and not self.mid_step

    def _finish(self) -> None:
        if self.pool.closed:  # which is why the order seems to have run out
            raise self.refusal()
        if self._order.error is not None:
            raise self._order.error
        self._ended_by, self.answered = END, True
        self.end_epoch()
        self.mid_step = False

    @property
    def has_run_out(self) -> bool:
        return self._ended_by is END

    def set_aside(self) -> list[Task]:
        """Ends the epoch on these workers only. Returns the undelivered tasks, fit to be sent again."""
        if self._epoch is None:
            return []
        tasks = [task for task in (self._due, *self.scheduler.unfinished()) if task is not None]
        self.end_epoch(for_good=False)
        return [Task(task.number, task.place, task.indices, task.names) for task in tasks]

    def end_epoch(self, for_good: bool = True) -> None:
        """Drops whatever is undelivered. The workers stay."""
        self._stop_stages()
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            self._counters.stop()
            epoch.order.close(ran_out=self.has_run_out) if for_good else epoch.order.set_aside()
            self._due = self._failed = None
            for reply in self.scheduler.drop_finished():
                discard(reply)

    def _start_stages(self, stages: list[Stage]) -> None:
        self._stages = StageThread(self.pool.inbox, stages, self._makers)
        self._inbox = self._stages.outbox

    def _stop_stages(self) -> None:
        stages, self._stages, self._inbox = self._stages, None, self.pool.inbox
        if stages is not None:
            stages.stop()

    def close(self, wait: bool = True) -> None:
        if self._pid == pid():
            try:
                self.pool.closed = True
                if self.mid_step and self._ended_by is None:
                    self._stop_stages()  # the step closes the sampler: if we did, that would look like its end
                else:
                    self.end_epoch()
            finally:
                self.pool.close(wait)

    def drop(self) -> None:
        """After an error the workers are ending already, and needn't hold up whoever frees the iterator."""
        if not isinstance(self._ended_by, BaseException):
            self.close()

    def abort(self, error: BaseException) -> None:
        """Ends the workers, and has every later `next` raise, since a short epoch would be silent."""
        if self._comes_of_closing(error):
            self.mid_step = False
            self.close(wait=False)
            raise self.refusal() from None
        if not isinstance(self._ended_by, BaseException):
            explain_limit(error)
            if is_closed_descriptor(error):
                add_note(error, "A descriptor was closed by code in this process that doesn't own it.")
            interrupted = RuntimeError(f"This iterator was interrupted in the middle of a step. {_AGAIN}")
            self._ended_by = interrupted if _is_interruption(error) else error
        self.close(wait=False)

    def refusal(self) -> BaseException:
        if isinstance(self._ended_by, BaseException):
            if _AGAIN not in str(self._ended_by):
                add_note(self._ended_by, f"This ended the iterator. {_AGAIN}")
            return self._ended_by.with_traceback(None)
        if is_exiting() and threading.current_thread().daemon:
            return SystemExit()  # ends a daemon thread quietly
        what = "interrupted in the middle of a step" if self.mid_step else "closed"
        return RuntimeError(f"This iterator was {what}. {_AGAIN}")
