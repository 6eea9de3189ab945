"""A pool at work on an epoch. The path of every batch is in csrc's flow.pyx, and all that is rare is here."""

import threading
from functools import partial
from typing import Any

from loaderpool._errors import (
    WarnOnce,
    add_note,
    explain_limit,
    from_signal_handler,
    is_closed_descriptor,
    raise_if_from_handler,
)
from loaderpool._native.flow import END, Flow
from loaderpool._native.memory import pid
from loaderpool._native.process import with_signals_held
from loaderpool._native.scheduler import Scheduler
from loaderpool._order import EpochOrder, OpenEpoch
from loaderpool._pools import Pool, is_exiting
from loaderpool._protocol import Outcome, Reply, Task, WorkerSpec, discard

from .copies import Copies
from .history import History
from .overlap import EarlyStart
from .stages import Stage, StagesInNext, StageThread
from .stats import Counters
from .supervisor import Supervisor

_AGAIN = "Call iter() on the loader again."
# Waiting is counted in slices, and never as more than a slice, so that Ctrl-Z causes no timeout.
_SLICE = 0.1


def _is_interruption(error: BaseException) -> bool:
    return not isinstance(error, Exception) or from_signal_handler(error)


class Pipeline(Flow):
    pool: Pool
    _order: EpochOrder
    _counters: Counters
    copies: Copies | None = None  # of workers that outlast an epoch

    def __init__(self, pool: Pool, warn_once: WarnOnce, history: History) -> None:
        self.pool, self._inbox = pool, pool.inbox
        self._warn_once, self._history, self._latest = warn_once, history, history.latest
        self._pid = pid()
        self._stages: StageThread | None = None
        self._epoch: OpenEpoch | None = None
        self._early: EarlyStart | None = None
        self._unwanted: list[Task] = []  # early work that was thrown away, on which a worker may still be

    @property
    def is_foreign(self) -> bool:
        """Whether this is a forked child, in which the parent's workers and threads are of no use."""
        return self._pid != pid() and not (self.pool.survives_fork and self._stages is None)

    @property
    def reusable(self) -> bool:
        return self._pid == pid() and not self.pool.closed and not self.mid_step

    def begin(
        self,
        epoch: OpenEpoch,
        specs: list[WorkerSpec],
        stages: list[Stage],
        counters: Counters,
        again: list[Task] | None,
    ) -> None:
        """If the epoch had begun on other workers, `again` has the tasks that those were given in vain."""
        pool, order, options = self.pool, epoch.order, epoch.source.options
        self.end_epoch()
        self._least_depth = options.prefetch if pool.extra_tasks and epoch.any_worker else 0
        self._scheduler = scheduler = Scheduler(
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
        self._epoch, self._order, self._counters, self._makers = epoch, order, counters, options.makers
        self._transfer = (
            StagesInNext(stages, counters.transfer) if stages and not pool.prefetches else counters.transfer
        )
        self._slice, self._looked = min(_SLICE, options.timeout or _SLICE), 0.0
        # A dataset that is told its epoch may share it between the workers, so none can be told the next one early.
        may_overlap = pool.prefetches and epoch.source.computes_ahead and epoch.start_for(0).dataset_epoch is None
        self._prefetches, self._looks_ahead = pool.prefetches, may_overlap and options.overlap_epochs and again is None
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
            for number, task in enumerate(again or ()):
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
                self._scheduler.retire(worker)

    def forget_early_start(self) -> None:
        """The pool is about to be given other work."""
        self._early, self._unwanted = None, []

    def _on_all_sent(self) -> None:
        assert self._epoch is not None
        self._early = EarlyStart(self.pool, self._epoch.following())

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
        status = self._supervisor.look(self._scheduler.awaited())
        stack = self._supervisor.stack_if_overdue(min(seconds, 2 * _SLICE), status)
        self.mid_step = True
        return min(_SLICE, self._supervisor.on_wait(status, stack, hint))

    def _on_failed(self, task: Task, error: BaseException) -> None:
        if self._epoch is not None:
            self._history.note_failure(self._epoch, task, error)

    def _on_unreadable(self, reply: Reply, error: Exception) -> Any:
        raise_if_from_handler(error)
        reply.fail(error)
        return error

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
        tasks = [task for task in (self._due, *self._scheduler.unfinished()) if task is not None]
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
            for reply in self._scheduler.drop_finished():
                discard(reply)

    def _start_stages(self, stages: list[Stage]) -> None:
        self._inbox = self._stages = StageThread(self.pool.inbox, stages, self._makers)

    def _stop_stages(self) -> None:
        stages, self._stages, self._inbox = self._stages, None, self.pool.inbox
        if stages is not None:
            stages.stop()

    def close(self, wait: bool = True) -> None:
        if self._pid == pid():
            try:
                self.pool.closed = True
                if self.mid_step and self._ended_by is None:
                    self._stop_stages()  # the step would take a closed sampler for a finished one, so it closes that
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
