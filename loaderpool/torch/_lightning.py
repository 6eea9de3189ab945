"""Lightning's Trainer, whose loop decides where a run is.

Left alone, it saves only rank 0's state, and that one batch late for an unsized loader. It loads none at an epoch's end
or once `estimated_stepping_batches` was read, and can't open the checkpoint with another loader. So we stand in front
of a few methods of its loops. A callback would have to be added to every Trainer, since a program may first import
loaderpool inside `train_dataloader()`.

By then Lightning has let go of the checkpoint, but it keeps any key of its epoch counter. So our record lives there.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from loaderpool._base import LoaderBase
from loaderpool._common import Known, raise_if_from_handler, warn
from loaderpool._order import Checkpoint, one_batch_back

from ._intercept import intercept
from ._loader import DataLoader
from ._ranks import Resuming, collect, rank_and_count

_KEY = "loaderpool"
_WAIT, _WAIT_AFTER_ERROR = 60.0, 5.0  # seconds for the other ranks' states
_READ_AHEAD = 3  # the positions that the loop may be at: before the batch in its step, and before the one after


@dataclass
class _Record:
    """A checkpoint has its fields. They are part of format 3."""

    epoch: int  # Lightning's, in which the loaders' passes began
    is_over: bool  # its last batch has been trained on
    steps: int  # the batches of all epochs so far
    built_in: int | None  # the epoch in which the loaders were built, or None in a checkpoint without a record
    states: list[list[Any] | None]  # by rank and loader


@dataclass
class _Run:
    """One call of `fit`."""

    epoch: int | None = None
    trail: dict[int, list[Checkpoint]] = field(default_factory=dict)  # by the batches fetched in this epoch
    record: _Record | None = None  # until the first epoch has started
    continues: bool = False  # in the record's epoch
    others: list[Any] = field(default_factory=list)  # the states of loaders that aren't ours
    hosts: list[Resuming] = field(default_factory=list)


def _loaders(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def _is_ours(loader: Any) -> bool:
    return issubclass(type(loader), LoaderBase) and not (isinstance(loader, DataLoader) and loader._lp_left_to_torch())


def _ours(loop: Any) -> list[Any]:
    return list(filter(_is_ours, _loaders(loop)))


def _stateful(loop: Any) -> list[Any]:
    protocol = sys.modules[loop._combined_loader._state_dicts.__module__]._Stateful
    return [each for each in _loaders(loop) if isinstance(each, protocol)]


def _save(theirs: Any, loop: Any, *arguments: Any, **keywords: Any) -> Any:
    if not (loaders := _ours(loop)):
        return theirs(loop, *arguments, **keywords)
    run, batches, fetcher = vars(loop).get("_lp_run") or _Run(), loop.epoch_loop.batch_progress, loop._data_fetcher
    done = batches.current.processed
    ran_out = batches.is_last_batch or (fetcher is not None and fetcher.done and not getattr(fetcher, "batches", ()))
    is_over = ran_out and done == batches.current.ready
    shown = None if is_over else run.trail.get(done)
    try:
        for loader, checkpoint in zip(loaders, shown or ()):
            loader._lp_kept.tracker.host.shown = checkpoint
        saved = theirs(loop, *arguments, **keywords)
    finally:
        for loader in loaders:
            loader._lp_kept.tracker.host.shown = None
    states = list(zip(_stateful(loop), saved["state_dict"].pop("combined_loader")))
    if others := [state for loader, state in states if not _is_ours(loader)]:
        saved["state_dict"]["combined_loader"] = others
    record = run.record
    if record is None and run.epoch is not None and (done or shown or is_over):  # or else nothing has happened
        steps, own = batches.total.processed, [state for loader, state in states if _is_ours(loader)]
        everyones = collect(str(steps), own, _WAIT_AFTER_ERROR if loop.trainer.interrupted else _WAIT)
        record = _Record(run.epoch, is_over, steps, loop._last_train_dl_reload_epoch, everyones)
    if record is not None:
        saved["epoch_progress"]["total"][_KEY] = vars(record).copy()
    return saved


def _set_up(theirs: Any, loop: Any) -> None:
    """Lightning is about to make iterators, before it knows where the run goes on. Ours are to read nothing yet."""
    is_restored = _KEY in vars(loop.epoch_progress.total) or loop._combined_loader_states_to_load
    if not _ours(loop) or not (is_restored or loop.trainer._checkpoint_connector._loaded_checkpoint):
        return theirs(loop)  # type: ignore[no-any-return]
    loop._combined_loader._lp_waits = True


def _make_iterators(theirs: Any, fetcher: Any) -> Any:
    waiting = filter(_is_ours, fetcher.combined_loader.flattened if _waits(fetcher) else ())
    loaders_kept = [loader._lp_kept for loader in waiting]
    try:
        for kept in loaders_kept:
            kept.gives_nothing = True
        return theirs(fetcher)
    finally:
        for kept in loaders_kept:
            kept.gives_nothing = False


def _waits(fetcher: Any) -> bool:
    return getattr(fetcher.combined_loader, "_lp_waits", False)


def _take_record(loop: Any, run: _Run) -> _Record | None:
    fields, batches = vars(loop.epoch_progress.total).pop(_KEY, None), loop.epoch_loop.batch_progress
    run.others, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if fields is not None:
        return _Record(**fields) if fields["steps"] == batches.total.processed else None
    if len(run.others) != len(stateful := _stateful(loop)):
        return None
    # Up to format 2, rank 0's states were in Lightning's own list.
    states, epochs = list(zip(stateful, run.others)), loop.epoch_progress.current
    run.others = [state for loader, state in states if not _is_ours(loader)]
    is_counted = epochs.ready == epochs.processed
    own = [state for loader, state in states if _is_ours(loader)]
    return _Record(epochs.processed - is_counted, batches.is_last_batch or is_counted, 0, None, [own])


def _restore(theirs: Any, loop: Any) -> None:
    """Lightning works out where it goes on. Its counters are first made to say where the unbroken run would be."""
    if not _ours(loop):
        return theirs(loop)  # type: ignore[no-any-return]
    loop._lp_run = run = _Run()
    if (record := _take_record(loop, run)) is None:
        return theirs(loop)  # type: ignore[no-any-return]
    epochs = loop.epoch_progress
    # It counts an epoch that max_steps cut short as a whole one. With max_steps it still goes on from that batch.
    run.record, run.continues = (
        record,
        not record.is_over and (epochs.current.processed == record.epoch or loop.restarting),
    )
    if run.continues or epochs.current.processed == record.epoch:
        for counts in epochs.total, epochs.current:
            counts.ready = counts.started = record.epoch + 1
            counts.processed = counts.completed = record.epoch
        loop.restarting = True
        batches = loop.epoch_loop.batch_progress
        batches.is_last_batch = record.is_over
        batches.total.ready = batches.total.started = batches.total.processed  # a step under way is taken again
    theirs(loop)
    if record.built_in is not None:
        loop._last_train_dl_reload_epoch = record.built_in
    if epochs.current.processed > record.epoch and (loop.restarted_mid_epoch or loop.restarted_on_epoch_end):
        loop.reset_restart_stage()  # or the new epoch would lack its on_train_epoch_start
        epochs.total.completed, epochs.current.completed = epochs.total.processed, epochs.current.processed
    if not run.continues:  # before the hooks, which may then change what was loaded
        _load(loop, run, record)


def _load(loop: Any, run: _Run, record: _Record) -> None:
    loaders, rank = _ours(loop), rank_and_count()[0]
    states = (record.states[rank] if rank < len(record.states) else None) or record.states[0] or []
    for number, loader in enumerate(loaders):
        tracker, host = loader._lp_kept.tracker, Resuming()
        tracker.host, host.is_due = host, run.continues
        host.adjust = functools.partial(_as_the_loop_has_it, loop, run, record)
        run.hosts.append(host)
        try:
            if len(states) != len(loaders):
                raise ValueError(f"It has the states of {len(states)} loaders, and this run has {len(loaders)}.")
            loader.load_state_dict(states[number])
        except ValueError as error:
            raise_if_from_handler(error)
            warn(f"The epoch starts from its beginning, since the checkpoint's position can't be used. {error}")
            host.refused = True
        finally:
            host.adjust = None
        loaded = tracker.counter.next.loaded
        if host.refused or loaded is None:
            tracker.counter.name(loader._lp_samplers(), loop.epoch_progress.current.processed)
        elif run.continues and loaded.next_epoch is None:  # a loader that had ended beside a longer one stays so
            tracker.counter.name(loader._lp_samplers(), loaded.epoch)


def _as_the_loop_has_it(loop: Any, run: _Run, record: _Record, saved: Checkpoint) -> Checkpoint:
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
    if (run := vars(loop).get("_lp_run")) is None or not _ours(loop):
        return theirs(epoch_loop, fetcher)  # type: ignore[no-any-return]
    record, run.record, run.trail, run.epoch = run.record, None, {}, loop.epoch_progress.current.processed
    if record is None and not _waits(fetcher):
        return theirs(epoch_loop, fetcher)  # type: ignore[no-any-return]
    if record is not None and run.continues:  # after Lightning has told the samplers its epoch
        _load(loop, run, record)
    elif record is not None and run.epoch > record.epoch:
        batches.reset_on_run()  # it may take the last epoch's end for this one's
    loop._combined_loader._lp_waits = True  # some versions make iterators here
    theirs(epoch_loop, fetcher)
    loop._combined_loader._lp_waits = False
    if not batches.is_last_batch:
        if loop.restarting:
            for loader, state in zip((each for each in _stateful(loop) if not _is_ours(each)), run.others):
                loader.load_state_dict(state)
        iter(fetcher)
        run.trail = {batches.current.ready: run.trail[0]} if run.trail else {}
        fetcher.fetched += batches.current.ready


def _before_fetch(theirs: Any, epoch_loop: Any) -> None:
    loop = epoch_loop.trainer.fit_loop
    # A training_step that takes the iterator itself may fetch any number of batches.
    if (run := vars(loop).get("_lp_run")) is not None and hasattr(fetcher := loop._data_fetcher, "batches"):
        run.trail.pop(fetcher.fetched - _READ_AHEAD, None)
        run.trail[fetcher.fetched] = [loader._lp_checkpoint(fresh=False) for loader in _ours(loop)]
    theirs(epoch_loop)


def _after_fetch(theirs: Any, epoch_loop: Any) -> None:
    """Lightning would end an epoch that has started anew at its length, and leave its last samples out."""
    theirs(epoch_loop)
    trainer = epoch_loop.trainer
    if (run := vars(trainer.fit_loop).get("_lp_run")) is None or not run.hosts:
        return
    hosts, run.hosts, fetcher = run.hosts, [], trainer.fit_loop._data_fetcher
    is_whole = type(trainer.limit_train_batches) is float and trainer.limit_train_batches == 1
    # This schedule raises after more steps than it was made for.
    is_counted = trainer.max_steps < 0 and any(
        isinstance(c.scheduler, OneCycleLR) for c in trainer.lr_scheduler_configs
    )
    if all(host.started_anew for host in hosts) and fetcher.length is not None and is_whole and not is_counted:
        epoch_loop.batch_progress.current.reset()
        fetcher.fetched, run.trail = 0, {}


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
