"""Lightning's Trainer, whose loop decides where a run is.

Left alone, it saves only rank 0's state, and that one batch late for an unsized loader. It loads none at an epoch's end
or once `estimated_stepping_batches` was read, and can't open the checkpoint with another loader. So we stand in front
of a few methods of its loops, which `_join` lists.

Rank 0 waits a minute for the other ranks' states, or 5 seconds after an error, and then saves without them.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from loaderpool._compat import Known
from loaderpool._datasets import as_mix
from loaderpool._errors import raise_if_from_handler, warn
from loaderpool._order import Checkpoint, one_batch_back

from ._intercept import intercept
from ._lightning_record import (
    KEY,
    Record,
    all_loaders,
    divide,
    is_ours,
    leave_batches,
    mend_counters,
    our_loaders,
    stateful_loaders,
    take_record,
)
from ._ranks import Resuming, collect, rank_and_count

_WAIT, _WAIT_AFTER_ERROR = 60.0, 5.0  # seconds for the other ranks' states
_READ_AHEAD = 3  # the positions that the loop may be at: before the batch in its step, and before the one after


@dataclass
class _Run:
    """One call of `fit`."""

    epoch: int | None = None
    # The loaders' positions and `Record.cycled`, by the batches fetched in this epoch.
    trail: dict[int, tuple[list[Checkpoint], list[bool]]] = field(default_factory=dict)
    # The rest is for a resume, until its first batch.
    record: Record | None = None
    continues: bool = False  # among the batches of the record's epoch
    others: list[Any] = field(default_factory=list)  # the states of loaders that aren't ours
    cycled: list[bool] = field(default_factory=list)
    policies: list[Resuming] = field(default_factory=list)


def _cycled(loop: Any) -> list[bool]:
    return getattr(loop._combined_loader._iterator, "_consumed", [])


def _save(theirs: Any, loop: Any, *arguments: Any, **keywords: Any) -> Any:
    if not (loaders := our_loaders(loop)):
        return theirs(loop, *arguments, **keywords)
    run, batches, fetcher = (
        vars(loop).get("_loaderpool_run") or _Run(),
        loop.epoch_loop.batch_progress,
        loop._data_fetcher,
    )
    done, is_over = batches.current.processed, batches.is_last_batch
    if hasattr(fetcher, "batches"):
        is_over = (is_over or fetcher.done) and fetcher.fetched <= done
    shown, cycled = (not is_over and run.trail.get(done)) or ([], _cycled(loop))
    try:
        for loader, checkpoint in zip(loaders, shown):
            loader._loaderpool.tracker.policy.shown = checkpoint
        saved = theirs(loop, *arguments, **keywords)
    finally:
        for loader in loaders:
            loader._loaderpool.tracker.policy.shown = None
    own, others = divide(loop, saved["state_dict"].pop("combined_loader"))
    if others:
        saved["state_dict"]["combined_loader"] = others
    record = run.record
    if record is None and run.epoch is not None and (done or shown or is_over):  # or else nothing has happened
        steps = batches.total.processed
        everyones = collect(str(steps), own, _WAIT_AFTER_ERROR if loop.trainer.interrupted else _WAIT)
        record = Record(run.epoch, is_over, steps, loop._last_train_dl_reload_epoch, everyones, list(cycled))
    if record is not None:
        saved["epoch_progress"]["total"][KEY] = vars(record).copy()
    return saved


def _set_up(theirs: Any, loop: Any) -> None:
    """Lightning is about to make iterators, before it knows where the run goes on. Ours are to read nothing yet."""
    is_restored = KEY in vars(loop.epoch_progress.total) or loop._combined_loader_states_to_load
    if not our_loaders(loop) or not (is_restored or loop.trainer._checkpoint_connector._loaded_checkpoint):
        return theirs(loop)  # type: ignore[no-any-return]
    loop._combined_loader._loaderpool_waits = True


def _make_iterators(theirs: Any, fetcher: Any) -> Any:
    waiting = filter(is_ours, fetcher.combined_loader.flattened if _waits(fetcher) else ())
    loaders_kept = [loader._loaderpool.kept for loader in waiting]
    try:
        for kept in loaders_kept:
            kept.gives_nothing = True
        return theirs(fetcher)
    finally:
        for kept in loaders_kept:
            kept.gives_nothing = False


def _waits(fetcher: Any) -> bool:
    return getattr(fetcher.combined_loader, "_loaderpool_waits", False)


def _restore(theirs: Any, loop: Any) -> None:
    if not our_loaders(loop):
        return theirs(loop)  # type: ignore[no-any-return]
    loop._loaderpool_run = run = _Run()
    run.record, run.others = take_record(loop)
    if (record := run.record) is None:
        return theirs(loop)  # type: ignore[no-any-return]
    run.continues, epochs = mend_counters(loop, record), loop.epoch_progress
    theirs(loop)
    if record.built_in is not None:
        loop._last_train_dl_reload_epoch = record.built_in
    if epochs.current.processed > record.epoch and (loop.restarted_mid_epoch or loop.restarted_on_epoch_end):
        loop.reset_restart_stage()  # or the new epoch would lack its on_train_epoch_start
        epochs.total.completed, epochs.current.completed = epochs.total.processed, epochs.current.processed
    if not run.continues:  # before the hooks, which may then change what was loaded
        _load(loop, run, record)


def _load(loop: Any, run: _Run, record: Record) -> None:
    loaders, rank = our_loaders(loop), rank_and_count()[0]
    states = (record.states[rank] if rank < len(record.states) else None) or record.states[0] or []
    for number, loader in enumerate(loaders):
        tracker, policy = loader._loaderpool.tracker, Resuming()
        tracker.policy, policy.is_due = policy, run.continues
        policy.adjust = functools.partial(_as_the_loop_has_it, loop, run, record)
        run.policies.append(policy)
        try:
            if len(states) != len(loaders):
                raise ValueError(f"It has the states of {len(states)} loaders, and this run has {len(loaders)}.")
            loader.load_state_dict(states[number])
        except ValueError as error:
            raise_if_from_handler(error)
            warn(f"The epoch starts from its beginning, since the checkpoint's position can't be used. {error}")
            policy.refused = True
        finally:
            policy.adjust = None
        loaded = tracker.counter.next.loaded
        if policy.refused or loaded is None:
            tracker.counter.name(loader._loaderpool.samplers(loader), loop.epoch_progress.current.processed)
        elif run.continues and loaded.next_epoch is None:  # a loader that had ended beside a longer one stays so
            tracker.counter.name(loader._loaderpool.samplers(loader), loaded.epoch)


def _as_the_loop_has_it(loop: Any, run: _Run, record: Record, saved: Checkpoint) -> Checkpoint:
    position = saved.position
    if not run.continues and (position.finished or position.under_way):
        following = max(saved.following, saved.epoch + 1)  # as after limit_train_batches
        return replace(saved, next_epoch=None if position.finished and following == saved.epoch + 1 else following)
    if (
        run.continues
        and record.built_in is None
        and position.batches == loop.epoch_loop.batch_progress.current.ready + 1
    ):
        if (earlier := one_batch_back(saved)) is not None:
            return earlier
        warn("This checkpoint is from loaderpool 0.2.0 or before, and lacks the batch that Lightning had read ahead.")
    return saved


def _start_epoch(theirs: Any, epoch_loop: Any, fetcher: Any) -> None:
    loop, batches = epoch_loop.trainer.fit_loop, epoch_loop.batch_progress
    if (run := vars(loop).get("_loaderpool_run")) is None or not (loaders := our_loaders(loop)):
        return theirs(epoch_loop, fetcher)  # type: ignore[no-any-return]
    if len(all_loaders(loop)) > 1 and (run.epoch is not None or run.record is not None or fetcher.fetched):
        for loader in loaders:  # one that cycles has used more epochs than Lightning has told its sampler of
            loader._loaderpool.tracker.counter.keep_ahead(loader._loaderpool.samplers(loader))
    record, run.record, run.trail, run.epoch = run.record, None, {}, loop.epoch_progress.current.processed
    for loader in loaders:  # one that was built anew for this epoch would start its Mix over
        engine = loader._loaderpool
        if record is None and as_mix(loader.dataset) and engine.tracker.counter.unused < run.epoch:
            engine.tracker.counter.follow(engine.samplers(loader), run.epoch)
    if record is None and not _waits(fetcher):
        return theirs(epoch_loop, fetcher)  # type: ignore[no-any-return]
    if record is not None and run.continues:  # after Lightning has told the samplers its epoch
        _load(loop, run, record)
        run.cycled = record.cycled
    elif record is not None and run.epoch > record.epoch:
        batches.reset_on_run()  # it may take the last epoch's end for this one's
    loop._combined_loader._loaderpool_waits = True  # some versions make iterators here
    theirs(epoch_loop, fetcher)
    loop._combined_loader._loaderpool_waits = False
    if not batches.is_last_batch:
        _go_on(loop, run, fetcher)


def _go_on(loop: Any, run: _Run, fetcher: Any) -> None:
    """Makes the iterators that had to wait."""
    if loop.restarting:
        for loader, state in zip((each for each in stateful_loaders(loop) if not is_ours(each)), run.others):
            loader.load_state_dict(state)
    done = loop.epoch_loop.batch_progress.current.ready
    iter(fetcher)
    run.trail, fetcher.fetched = {done: run.trail[0]} if run.trail else {}, fetcher.fetched + done
    first, *others = all_loaders(loop)
    if run.continues and not others and (loaded := first._loaderpool.tracker.counter.next.resumed) is not None:
        # The batch size or the number of ranks may be another.
        left = first._loaderpool.plan(first).source.batches_left(loaded)
        if left:
            leave_batches(loop, left)


def _before_fetch(theirs: Any, epoch_loop: Any) -> None:
    loop = epoch_loop.trainer.fit_loop
    # A training_step that takes the iterator itself may fetch any number of batches.
    if (run := vars(loop).get("_loaderpool_run")) is not None and hasattr(fetcher := loop._data_fetcher, "batches"):
        cycled = _cycled(loop)
        if len(run.cycled) == len(cycled):
            cycled[:], run.cycled = run.cycled, []
        run.trail.pop(fetcher.fetched - _READ_AHEAD, None)
        run.trail[fetcher.fetched] = (
            [loader._loaderpool.checkpoint(loader, fresh=False) for loader in our_loaders(loop)],
            [*cycled],
        )
    theirs(epoch_loop)


def _after_fetch(theirs: Any, epoch_loop: Any) -> None:
    theirs(epoch_loop)
    loop = epoch_loop.trainer.fit_loop
    if (run := vars(loop).get("_loaderpool_run")) is not None and run.policies:
        policies, run.policies = run.policies, []
        if all(policy.started_anew for policy in policies):
            leave_batches(loop, None)


@functools.cache
def _join(fit_loop: Any) -> None:
    epoch_loop = sys.modules[fit_loop.__module__]._TrainingEpochLoop
    fetcher = sys.modules[fit_loop.__module__.replace("fit_loop", "fetchers")]._PrefetchDataFetcher
    methods: list[tuple[type, str, Callable[..., Any]]] = [
        (fetcher, "__iter__", _make_iterators),
        (fit_loop, "state_dict", _save),
        (fit_loop, "_load_combined_loader_states", _set_up),
        (fit_loop, "reset", _restore),
        (epoch_loop, "on_run_start", _start_epoch),
        (epoch_loop, "_on_before_fetch", _before_fetch),
        (epoch_loop, "_on_after_fetch", _after_fetch),
    ]
    # Loops from before Lightning 2.5 save and load the state in their own way.
    if hasattr(fit_loop, "restarted_mid_epoch") and all(hasattr(owner, name) for owner, name, _ in methods):
        for method in methods:
            intercept(*method)


def join() -> None:
    for known in Known.FIT_LOOP, Known.STANDALONE_FIT_LOOP:
        if (fit_loop := known.find()) is not None:
            _join(fit_loop)
