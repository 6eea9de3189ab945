from collections.abc import Sequence
from typing import Any

from loaderpool._native.board import Board, Lane
from loaderpool._native.tasks import Task

class BatchMaker:
    """A subclass has `note`, `_note_slow` and the methods that start with `_load_`."""

    seeder: Any
    samples: int
    _board: Board
    _lane: Lane
    _collator: Any
    _reserve: Any
    _samples: Any  # the dataset, or what stands in for it
    _shortcut: Any
    _names: Sequence[Any]
    _generators: dict[int, Any]  # that `rng()` has given in this batch, by offset
    _number: int
    _place: int
    _loads: int  # in this epoch, without the shortcut
    _batched: bool
    _is_plain: bool  # no skipping, no threads and no `__getitems__`
    _may_substitute: bool
    _names_are_places: bool
    _reseeds: bool  # `seeder` does anything
    _minds_ranks: bool  # the seeds depend on the indices, or a draw is to be warned of
    _replays: bool
    _first_batch: Sequence[Any] | None  # the indices of the first that it has ever made
    _first_number: int
    def load(self, task: Task, indices: Any) -> Any: ...
    def load_by_shortcut(self, task: Task, indices: Any) -> Any: ...
    def _restart(self) -> None:
        """Begins an attempt at the batch, with the same draws as any other."""
    def _make_plainly(self, listed: list[Any]) -> Any: ...
