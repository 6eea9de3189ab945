"""What a loader remembers of its batches, for `last_batch` and `replay`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from loaderpool._datasets import as_mix
from loaderpool._errors import WorkerDiedError, add_note, clean_index
from loaderpool._marks import Mark, stateful
from loaderpool._order import OpenEpoch, Source
from loaderpool._protocol import Task

_MOST_RUNS = 1000
_OWN = -1


@dataclass(frozen=True)
class BatchInfo:
    """Which batch the loader gave last. `number` counts from 0 in its epoch, and `indices` is None for a stream."""

    __module__ = "loaderpool"

    epoch: int
    number: int
    indices: tuple[Any, ...] | None


def settings_of(source: Source, seed: int | None, size: int | None) -> dict[str, Any]:
    """What decides an epoch's batches, of that which can be changed."""
    dataset = source.dataset
    settings: dict[str, Any] = {
        "the dataset's length": size,
        "the seed": seed,
        "the batch size": source.options.batch_size,
        "the rank": source.seed_rank,
    }
    if _is_told(dataset) and shown_epoch(dataset) is None:  # any of its numbers may be its epoch
        numbers = {
            name: value for name, value in getattr(dataset, "__dict__", {}).items() if type(value) in (int, float)
        }
        settings["the dataset's numbers"] = numbers
    return settings


def _is_told(dataset: Any) -> bool:
    """A Mix follows whichever epoch a batch is of."""
    return hasattr(dataset, "set_epoch") and not as_mix(dataset)


def shown_epoch(dataset: Any) -> int | None:
    return stateful.epoch_of(dataset) if _is_told(dataset) else None


class EpochRecord(NamedTuple):
    settings: dict[str, Any]
    start: Mark  # where it was resumed
    dataset_epoch: int | None


class _Run(NamedTuple):
    """Epochs in a row that have one record. Its `dataset_epoch` is _OWN where that was each epoch's own number."""

    epochs: range
    record: EpochRecord


class Seen(NamedTuple):
    epoch: int
    task: Task
    left_out: Collection[int]


class History:
    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._forgotten = range(0)
        self.dataset_epoch: int | None = None  # in the latest epoch
        self.latest: list[Any] = [None, None]  # the OpenEpoch and the Task, which `Pipeline.hand_over` writes
        self._failed: Seen | None = None

    def begin(self, epoch: OpenEpoch) -> None:
        if not (epoch.seeds.repeatable and epoch.source.has_indices):  # nothing can be replayed
            return
        number, shown = epoch.upcoming.epoch, shown_epoch(epoch.source.dataset)
        self.dataset_epoch = told = epoch.dataset_epoch if shown is None else shown
        start = epoch.upcoming.resumed.position.mark if epoch.upcoming.resumed else Mark()
        settings = settings_of(epoch.source, epoch.randomness.seed, epoch.size)
        record = EpochRecord(settings, Mark(*start[:2]), _OWN if told == number else told)
        last = self._runs[-1] if self._runs else None
        if last is not None and last.record == record and last.epochs.start <= number <= last.epochs.stop:
            self._runs[-1] = _Run(range(last.epochs.start, max(last.epochs.stop, number + 1)), record)
        else:
            self._runs.append(_Run(range(number, number + 1), record))
        if len(self._runs) > _MOST_RUNS:
            oldest = self._runs.pop(0).epochs
            before = self._forgotten or oldest
            self._forgotten = range(min(before.start, oldest.start), max(before.stop, oldest.stop))

    def record_of(self, epoch: int) -> EpochRecord | None:
        """None for an epoch that this loader hasn't run."""
        for run in reversed(self._runs):
            if epoch in run.epochs:
                settings, start, told = run.record
                return EpochRecord(settings, start, epoch if told == _OWN else told)
        if epoch in self._forgotten:
            raise ValueError(
                f"The loader no longer knows how epoch {epoch} was set up. Replay on a new one that is set up that way."
            )
        return None

    def note_failure(self, epoch: OpenEpoch, task: Task, error: BaseException) -> None:
        if epoch.seeds.repeatable and epoch.source.has_indices:
            self._failed = Seen(epoch.upcoming.epoch, task, ())
            risk = ", which may crash your own process" if isinstance(error, WorkerDiedError) else ""
            add_note(error, f"To make this batch again{risk}: loader.replay({epoch.upcoming.epoch}, {task.number})")

    def _delivered(self) -> Seen | None:
        epoch, task = self.latest
        if task is None:
            return None
        notes = task.reply.notes
        return Seen(epoch.upcoming.epoch, task, {*(task.omit or ()), *(notes.skipped if notes else ())})

    def find(self, epoch: int, number: int) -> Task | None:
        known = (seen for seen in (self._failed, self._delivered()) if seen is not None)
        return next((seen.task for seen in known if (seen.epoch, seen.task.number) == (epoch, number)), None)

    def kept_in_last_batch(self) -> list[bool]:
        """For each of its task's samples, whether the batch has it."""
        if (seen := self._delivered()) is None or seen.task.names is None:
            return []
        return [offset not in seen.left_out for offset in range(len(seen.task.names))]

    def last_batch(self) -> BatchInfo | None:
        if (seen := self._delivered()) is None:
            return None
        epoch, names = self.latest[0], seen.task.names
        indices = _clean(names, seen.left_out) if epoch.source.has_indices and names is not None else None
        return BatchInfo(seen.epoch, epoch.order.number_of(seen.task), indices)


def _clean(names: Sequence[Any], left_out: Collection[int]) -> tuple[Any, ...]:
    return tuple(clean_index(name) for offset, name in enumerate(names) if offset not in left_out)
