"""What a loader remembers of its batches, for `last_batch` and `replay`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from loaderpool._common import Mark, Task, WorkerDiedError, add_note, wording
from loaderpool._order import OpenEpoch, Source


@dataclass(frozen=True)
class BatchInfo:
    """Which batch the loader gave last. `number` counts from 0 in its epoch, and `indices` is None for a stream."""

    __module__ = "loaderpool"

    epoch: int
    number: int
    indices: tuple[Any, ...] | None


def settings_of(source: Source, seed: int | None, size: int | None) -> dict[str, Any]:
    """What decides an epoch's batches, of that which can be changed."""
    return {
        "the dataset's length": size,
        "the seed": seed,
        "the batch size": source.options.batch_size,
        "the rank": source.rank,
    }


class EpochRecord(NamedTuple):
    settings: dict[str, Any]
    start: Mark  # where it was resumed
    dataset_epoch: int | None


class Seen(NamedTuple):
    epoch: int
    task: Task
    left_out: Collection[int]


class History:
    def __init__(self) -> None:
        self.epochs: dict[int, EpochRecord] = {}
        self.latest: list[Any] = [None, None]  # the OpenEpoch and the Task, which flow.pyx writes for each batch
        self._failed: Seen | None = None

    def begin(self, epoch: OpenEpoch) -> None:
        start = epoch.upcoming.resumed.position.mark if epoch.upcoming.resumed else Mark()
        self.epochs[epoch.upcoming.epoch] = EpochRecord(
            settings_of(epoch.source, epoch.randomness.seed, epoch.size), Mark(*start[:2]), epoch.dataset_epoch
        )

    def note_failure(self, epoch: OpenEpoch, task: Task, error: BaseException) -> None:
        if epoch.seeds.repeatable and epoch.source.has_indices:
            self._failed = Seen(epoch.upcoming.epoch, task, ())
            where = "this process, which it may crash too" if isinstance(error, WorkerDiedError) else "this process"
            add_note(
                error, f"To make this batch again in {where}: loader.replay({epoch.upcoming.epoch}, {task.number})"
            )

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
    return tuple(wording.clean_index(name) for offset, name in enumerate(names) if offset not in left_out)
