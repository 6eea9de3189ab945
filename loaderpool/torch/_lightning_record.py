"""What a Lightning checkpoint holds of our loaders, and how its counters are put where the unbroken run had them.

A program may first import loaderpool inside `train_dataloader()`. By then Lightning has let go of the checkpoint, but
it keeps any key of its epoch counter. So the record lives there, where other loaders don't look.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from loaderpool._base import LoaderBase

KEY = "loaderpool"


@dataclass
class Record:
    """A checkpoint has its fields. They are part of format 3."""

    epoch: int  # Lightning's, in which the loaders' passes began
    is_over: bool  # its last batch has been trained on
    steps: int  # the batches of all epochs so far
    built_in: int | None  # the epoch in which the loaders were built, or None in a checkpoint without a record
    states: list[list[Any] | None]  # by rank and loader
    cycled: list[bool] = field(default_factory=list)  # which of several loaders have ended once in this epoch


def all_loaders(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def is_ours(loader: Any) -> bool:
    return issubclass(type(loader), LoaderBase) and not loader._loaderpool.left_to_torch(loader)


def our_loaders(loop: Any) -> list[Any]:
    return list(filter(is_ours, all_loaders(loop)))


def stateful_loaders(loop: Any) -> list[Any]:
    protocol = sys.modules[loop._combined_loader._state_dicts.__module__]._Stateful
    return [each for each in all_loaders(loop) if isinstance(each, protocol)]


def divide(loop: Any, states: list[Any]) -> tuple[list[Any], list[Any]]:
    """Lightning's list of states as those of our loaders, and those of others."""
    pairs = [(is_ours(loader), state) for loader, state in zip(stateful_loaders(loop), states)]
    return [state for ours, state in pairs if ours], [state for ours, state in pairs if not ours]


def take_record(loop: Any) -> tuple[Record | None, list[Any]]:
    """Out of a loop that has been restored, with the states of other loaders."""
    fields, batches = vars(loop.epoch_progress.total).pop(KEY, None), loop.epoch_loop.batch_progress
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if fields is not None:
        return Record(**fields) if fields["steps"] == batches.total.processed else None, states
    if len(states) != len(stateful_loaders(loop)):
        return None, states
    # Up to format 2, rank 0's states were in Lightning's own list.
    (own, others), epochs = divide(loop, states), loop.epoch_progress.current
    is_counted = epochs.ready == epochs.processed
    return Record(epochs.processed - is_counted, batches.is_last_batch or is_counted, 0, None, [own]), others


def mend_counters(loop: Any, record: Record) -> bool:
    """Before Lightning works out from them where it goes on. Returns whether that is among the record's batches.

    They drift apart in a run that has been resumed. And an epoch that max_steps cut short counts as a whole one,
    although a run with max_steps goes on from that batch.
    """
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    is_counted = epochs.current.processed > record.epoch
    if is_counted and (record.is_over or not loop.restarting):
        return False
    for counts in epochs.total, epochs.current:
        counts.ready = counts.started = record.epoch + (not is_counted)  # if so, it gets its on_train_epoch_start
        counts.processed = counts.completed = record.epoch
    loop.restarting, batches.is_last_batch = True, record.is_over
    total, current = batches.total, batches.current
    total.ready = total.started = total.processed  # a step that was under way is taken again
    total.completed = total.processed - (current.processed - current.completed)
    return not record.is_over


def leave_batches(loop: Any, left: int | None) -> None:
    """Sets Lightning's count so that the epoch has so many more batches, or all. It would end it at its length."""
    trainer, fetcher, current = loop.trainer, loop._data_fetcher, loop.epoch_loop.batch_progress.current
    is_whole = type(trainer.limit_train_batches) is float and trainer.limit_train_batches == 1
    # This schedule raises after more steps than it was made for.
    is_fixed = trainer.max_steps < 0 and any(isinstance(c.scheduler, OneCycleLR) for c in trainer.lr_scheduler_configs)
    if fetcher.length is not None and is_whole and not is_fixed:
        fetcher.fetched = 0 if left is None else max(fetcher.length - left, 0)
        current.ready = current.started = current.processed = current.completed = fetcher.fetched
