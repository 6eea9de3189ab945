"""What `iter(loader)` returns. It owns the workers.

A loader with persistent workers restarts one iterator for each epoch. If `iter()` comes before that has run out, a
successor takes the workers. If the old iterator is advanced after all, it finishes its pass on new ones.

This file is compiled, so that no signal handler can run between `hand_over` and the loop's getting its batch.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

from loaderpool._errors import add_note, explain_limit
from loaderpool._native.handlers import note_handlers, note_usual_handlers
from loaderpool._native.keys import derive
from loaderpool._native.process import Finalizer
from loaderpool._order import OpenEpoch
from loaderpool._protocol import RngHandoff, Task
from loaderpool._random import OwnedGenerators, Seeds

from .copies import WorkerCopies
from .pipeline import END, Pipeline
from .plan import BetweenIterators, Plan
from .stages import Stage
from .stats import Counters
from .turns import take_turns

_STREAM_TAKEN_OVER = (
    "iter() was called on the loader again, and its persistent workers have left this pass over the stream. "
    "For a pass inside a pass, use a second loader, or persistent_workers=False."
)


def _unmasked(stop: StopIteration) -> RuntimeError:
    """Out of the user's code, it would pass for the end of the epoch."""
    error = RuntimeError("StopIteration was raised, which would have ended the epoch silently.")
    for note in getattr(stop, "__notes__", ()):
        add_note(error, note)
    return error


class Iterator:
    """All its names are private, since users hold it."""

    _pipeline: Pipeline | None = None
    _unread: bool  # the next batch is the epoch's first
    _plan: Plan
    _epoch: OpenEpoch | None
    _stages: list[Stage] | None
    _seeds: Seeds | None  # that the workers have had
    _finalizer: Finalizer | None = None
    _closer: Finalizer | None = None  # of an order that was set aside
    _left: list[Task] | None = None  # undelivered when a successor took its workers
    _handoffs: list[RngHandoff]  # for the next workers
    _owned: OwnedGenerators | None = None  # the dataset's generators, until new workers have been sent their turns
    _reads_all = False

    def __init__(self, kept: BetweenIterators, plan: Plan) -> None:
        self._kept, self._handoffs = kept, []
        self._is_watched: Callable[[], bool] = bool  # while it says so, each batch goes through `_prepare_with_care`
        self._lock = threading.RLock()
        if kept.on_iter is not None:
            kept.on_iter()
        self._restart(plan)

    def __next__(self) -> Any:
        if (pipeline := self._pipeline) is not None and pipeline.is_foreign:
            raise RuntimeError(
                "This iterator belongs to the process that this one was forked from. Call iter() on the loader again."
            )
        note_usual_handlers()
        lock = self._lock
        lock.acquire()  # quicker than `with`, and as safe in compiled code
        try:
            if pipeline is None or pipeline is not self._pipeline or self._unread or self._is_watched():
                batch, pipeline = self._prepare_with_care(), self._pipeline
                assert pipeline is not None
            else:
                batch = pipeline.next()
            if batch is not END:
                if not pipeline.is_current:
                    self._become_current()
                pipeline.hand_over()
                return batch
            self._on_end()
        except StopIteration as stop:
            raise _unmasked(stop) from stop
        finally:
            lock.release()
        raise StopIteration

    def _prepare_with_care(self) -> Any:
        """The next batch, or END. It doesn't count as delivered yet."""
        if self._pipeline is None:
            self._start_own_workers()
        assert self._pipeline is not None
        return self._first(self._pipeline) if self._unread else self._pipeline.next()

    def _restart(self, plan: Plan) -> None:
        """Moves on to the next epoch, with the same workers if they can serve it."""
        note_handlers()
        if self._pipeline is not None and self._pipeline.is_foreign:
            self._lock = threading.RLock()  # another thread may have held it at the fork
        with self._lock:
            try:
                self._closes = self._kept.closes
                self._take_plan(plan)
                # After a load the indices wait for the first next(), since Lightning sets the epoch only after iter().
                self._is_blank = self._kept.gives_nothing
                if self._kept.tracker.counter.next.loaded is None and not self._is_blank:
                    self._open(begin=self._plan.randomness.starts_at_once(plan.source))
                else:
                    self._start_workers()
            except StopIteration as stop:
                raise _unmasked(stop) from stop

    def _take_plan(self, plan: Plan) -> None:
        pipeline, options = self._pipeline, None
        if pipeline is not None and pipeline.reusable:
            options = plan.source.options.for_running_workers(self._plan.source.options)
        if pipeline is not None and options is not None:
            pipeline.end_epoch()
            plan = plan.with_options(options)
        else:
            if pipeline is not None:
                pipeline.drop()
            self._pipeline, self._seeds, self._handoffs = None, None, []
        self._epoch = self._left = None
        self._plan, self._stages, self._begun, self._unread = plan, None, False, True
        self._counters = self._kept.counters = Counters(plan.source)
        if self._pipeline is not None and self._pipeline.copies is not None:
            self._follow_changes(self._pipeline, self._pipeline.copies)

    def _follow_changes(self, pipeline: Pipeline, copies: WorkerCopies) -> None:
        if not (changes := copies.changes(self._plan.source)):
            return
        pipeline.forget_early_start()
        handoffs = [] if self._seeds is None else copies.bring_up_to_date(changes, self._seeds)
        if handoffs is None:
            return
        pipeline.drop()
        self._pipeline, self._handoffs, self._reads_all = None, handoffs, copies.reads_all
        self._seeds = self._seeds if handoffs else None  # the same seeds would give the same draws again
        self._counters.remarks["new workers"] = f"since {changes[0].place} was changed"

    def _successor(self) -> "Iterator":
        """The iterator to restart for the next epoch."""
        if (pipeline := self._pipeline) is None or pipeline.is_foreign:
            return self
        with self._lock:
            if not pipeline.reusable or (pipeline.has_run_out and not self._unread):
                return self
            successor, left = object.__new__(type(self)), pipeline.set_aside()
            vars(successor).update(vars(self), _epoch=None, _begun=False)
            successor._lock, successor._unread = threading.RLock(), True
            self._pipeline = self._finalizer = None
            self._left = left if self._plan.source.has_indices else []
            if self._epoch is not None:
                self._closer = Finalizer(partial(self._epoch.order.close, ran_out=False))
            return successor

    def _start_own_workers(self) -> None:
        """After a successor has taken them. Raises if it has none for another reason."""
        if self._left is None or self._closes != self._kept.closes:
            what = "failed to start" if self._left is None else "was closed"
            raise RuntimeError(f"This iterator {what}. Call iter() on the loader again.")
        epoch, source = self._epoch, self._plan.source
        if not (self._unread or source.has_indices):
            raise RuntimeError(_STREAM_TAKEN_OVER)
        self._plan = self._plan.with_options(replace(source.options, persistent_workers=False, overlap_epochs=False))
        self._seeds, self._stages, self._handoffs = None, None, []
        if epoch is None or not source.has_indices:
            return self._restart(self._plan)
        if not epoch.seeds.repeatable:  # the other workers have had those
            epoch.seeds = Seeds(derive(epoch.seeds.base, epoch.upcoming.epoch) >> 2)
        self._unread = False
        self._begin(epoch, self._left)

    def _start_workers(self) -> Pipeline:
        try:
            if self._pipeline is None:
                self._pipeline = Pipeline(self._plan.make_pool(), self._kept.warn_once, self._kept.history)
                self._finalizer = Finalizer(self._pipeline.drop)
                self._kept.pipelines.add(self._pipeline)
                if self._closes != self._kept.closes:  # while the sampler started, with nothing to close yet
                    self._pipeline.close()
                    raise self._pipeline.refusal()
                self._start_pool(self._pipeline)
            if self._stages is None:
                self._counters.transfer = self._plan.make_transfer()
                self._stages = self._plan.make_stages()
        except BaseException as error:
            explain_limit(error)
            if self._pipeline is not None:
                self._pipeline.abort(error)
            raise
        return self._pipeline

    def _start_pool(self, pipeline: Pipeline) -> None:
        pool, source, self._owned = pipeline.pool, self._plan.source, None
        if pool.prefetches and source.any_worker:
            owned = OwnedGenerators(self._plan.specs[0].roots)
            self._owned = owned if owned.by_place or pool.forks(source.options) else None  # unpickling may make one
        persists = source.options.persistent_workers and pool.prefetches
        copies = WorkerCopies(pool, source, self._reads_all) if persists else None
        pool.start(self._plan.specs)
        if copies is not None:
            copies.start(self._seeds, self._handoffs)
        pipeline.copies, self._handoffs = copies, []

    def _open(self, begin: bool) -> None:
        if self._epoch is not None and self._pipeline is not None:
            self._pipeline.end_epoch()
            self._epoch.order.close(ran_out=False)
        self._epoch, self._begun = None, False
        started = perf_counter()
        with self._kept.tracker.opening(self._plan.source, self._plan.randomness, self._seeds) as epoch:
            self._counters.totals.sampling += perf_counter() - started
            self._start_workers()
            if begin:
                self._begin(epoch)
        self._epoch = epoch
        self._kept.make_current(self._pipeline)

    def _begin(self, epoch: OpenEpoch, resend: list[Task] | None = None) -> None:
        self._counters.lasted = None
        pipeline = self._start_workers()
        if self._owned is not None:
            epoch.turns, self._owned = take_turns(self._owned, epoch.seeds.base, epoch.upcoming.epoch), None
        pipeline.begin(epoch, self._plan.specs, self._stages or [], self._counters, resend)
        self._seeds, self._begun = epoch.seeds, True

    def _become_current(self) -> None:
        """A state is of the pass that the loop has last taken a batch from."""
        assert self._epoch is not None
        self._kept.tracker.follow(self._epoch)
        self._kept.make_current(self._pipeline)

    def __iter__(self) -> "Iterator":
        return self

    def __len__(self) -> int:
        return self._plan.source.batch_count()

    def __bool__(self) -> bool:
        return True  # and not whatever __len__ makes of it

    def _on_end(self) -> None:
        if self._pipeline is not None and not self._plan.source.options.persistent_workers:
            self._pipeline.drop()
        if self._epoch is not None:
            self._counters.note_length(self._epoch, self._kept.length_was_asked)
            self._note_remark(self._epoch)

    def _note_remark(self, epoch: OpenEpoch) -> None:
        remark, is_warning = epoch.order.remark()
        if remark:
            self._counters.remarks["stream"] = remark
        if is_warning:
            self._kept.warn_once(f"In this epoch {remark}.")

    def _first(self, pipeline: Pipeline) -> Any:
        """The epoch's first batch. Until now the user may still name another epoch or load a state."""
        tracker = self._kept.tracker
        if pipeline.pool.closed:
            raise pipeline.refusal()
        if self._is_blank:
            return END
        if self._epoch is None or not tracker.confirm(self._epoch):
            self._open(begin=False)
        epoch = self._epoch
        assert epoch is not None
        try:
            if not self._begun:
                self._begin(epoch)
            stands = tracker.resume_stands(epoch, pipeline.preview)
            if epoch.order.reads_alone:
                pipeline.retire_idle()
                self._note_remark(epoch)
            batch = pipeline.next() if stands else END
        finally:
            self._unread = not (self._begun and pipeline.answered)
            tracker.after_first(epoch, not self._unread)
        # A state may have been taken after the last batch, which an unsized sampler or stream couldn't tell.
        resumed = epoch.upcoming.resumed
        was_over = batch is END and resumed is not None and resumed.position.under_way and not epoch.upcoming.named
        if stands and not was_over:
            return batch
        if not self._plan.source.options.persistent_workers:
            pipeline.drop()
        self._restart(self._plan)
        return self._first(self._start_workers())

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator can't be pickled. Save the loader's state_dict() instead.")
