"""What `iter(loader)` returns. It owns the workers, and a persistent loader's serves every epoch."""

import threading
from dataclasses import replace
from time import perf_counter
from typing import Any, NoReturn

from loaderpool._common import Seeds, errors
from loaderpool._native.flow import END, Stepper
from loaderpool._native.handlers import note_handlers
from loaderpool._native.process import Finalizer
from loaderpool._order import OpenEpoch

from . import surprises
from .pipeline import Pipeline
from .plan import BetweenIterators, Plan
from .stages import Stage
from .stats import Counters


class Iterator(Stepper):
    """`__next__` is in csrc's flow.pyx."""

    _pipeline: Pipeline | None
    _plan: Plan
    _epoch: OpenEpoch | None
    _stages: list[Stage] | None
    _seeds: Seeds | None  # that the workers have had

    def __init__(self, kept: BetweenIterators, plan: Plan) -> None:
        self._kept = kept
        self._lock = threading.RLock()
        if kept.on_iter is not None:
            kept.on_iter()
        self._restart(plan)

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
                raise self._unmask(stop) from stop

    def _take_plan(self, plan: Plan) -> None:
        pipeline, options = self._pipeline, None
        if pipeline is not None and pipeline.reusable:
            options = plan.source.options.for_running_workers(self._plan.source.options)
        if pipeline is not None and options is not None:
            pipeline.end_epoch()
            self._check_copies(plan.source)
            plan = replace(plan, source=type(plan.source)(replace(plan.source.inputs, options=options)))
        else:
            if pipeline is not None:
                pipeline.drop()
            self._pipeline, self._seeds = None, None
        self._epoch = None
        self._plan, self._stages, self._begun, self._unread = plan, None, False, True
        self._counters = self._kept.counters = Counters(plan.source)

    def _start_workers(self) -> Pipeline:
        try:
            if self._pipeline is None:
                self._pipeline = Pipeline(self._plan.make_pool(), self._kept.warn_once, self._kept.history)
                self._finalizer = Finalizer(self._pipeline.drop)
                self._kept.pipelines.add(self._pipeline)
                if self._closes != self._kept.closes:  # while the sampler started, with nothing to close yet
                    self._pipeline.close()
                    raise self._pipeline.refusal()
                self._pipeline.pool.start(self._plan.specs)
                self._check_copies = surprises.watch_copies(self._plan.source, self._kept)
            if self._stages is None:
                self._counters.transfer = self._plan.make_transfer()
                self._stages = self._plan.make_stages()
        except BaseException as error:
            errors.explain_limit(error)
            if self._pipeline is not None:
                self._pipeline.abort(error)
            raise
        return self._pipeline

    def _open(self, begin: bool) -> None:
        if self._epoch is not None and self._pipeline is not None:
            self._pipeline.end_epoch()
            self._epoch.order.close(ran_out=False)
        self._epoch, self._begun = None, False
        started = perf_counter()
        with self._kept.tracker.opening(self._plan.source, self._plan.randomness, self._seeds) as epoch:
            self._counters.sampling += perf_counter() - started
            self._start_workers()
            if begin:
                self._begin(epoch)
        self._epoch = epoch

    def _begin(self, epoch: OpenEpoch) -> None:
        self._counters.ended = None
        self._start_workers().begin(epoch, self._plan.specs, self._stages or [], self._counters)
        self._seeds, self._begun = epoch.seeds, True

    def __iter__(self) -> "Iterator":
        return self

    def __len__(self) -> int:
        return self._plan.source.batch_count()

    def __bool__(self) -> bool:
        return True  # and not whatever __len__ makes of it

    def _check_usable(self) -> None:
        pipeline = self._pipeline
        if pipeline is None or pipeline.is_foreign:
            whose = "failed to start" if pipeline is None else "belongs to the process that this one was forked from"
            raise RuntimeError(f"This iterator {whose}. Call iter() on the loader again.")

    @staticmethod
    def _unmask(stop: StopIteration) -> RuntimeError:
        """Out of the user's code, it would pass for the end of the epoch."""
        error = RuntimeError("StopIteration was raised, which would have ended the epoch silently.")
        for note in getattr(stop, "__notes__", ()):
            errors.add_note(error, note)
        return error

    def _on_end(self) -> None:
        if self._pipeline is not None and not self._plan.source.options.persistent_workers:
            self._pipeline.drop()
        if self._kept.length_was_asked and self._epoch is not None:
            surprises.check_length(self._epoch, self._kept)

    def _first(self, pipeline: Pipeline) -> Any:
        """Until now the user may still name the epoch or load a state. And if this fails, the epoch isn't used up."""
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
            holds = tracker.holds(epoch, pipeline.preview)
            batch = pipeline.next() if holds else END
        finally:
            self._unread = not (self._begun and pipeline.answered)
            tracker.after_first(epoch, not self._unread)
        # A state may have been taken after the last batch, which an unsized sampler or stream couldn't tell.
        resumed = epoch.upcoming.resumed
        was_over = batch is END and resumed is not None and resumed.position.under_way and not epoch.upcoming.named
        if holds and not was_over:
            return batch
        if not self._plan.source.options.persistent_workers:
            pipeline.drop()
        self._restart(self._plan)
        return self._first(self._start_workers())

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator can't be pickled. Save the loader's state_dict() instead.")
