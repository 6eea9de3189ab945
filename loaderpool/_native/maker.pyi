from collections.abc import Sequence
from typing import Any

from loaderpool._native.board import Board, Cursor
from loaderpool._native.tasks import Task

class BatchMaker:
    """A subclass has `note`, `_note_slow`, `_load_with_care` and `_load_watching_generators`."""

    seeder: Any
    samples: int
    _board: Board
    _cursor: Cursor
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
    def load(self, task: Task, indices: Any) -> Any: ...
    def load_by_shortcut(self, task: Task, indices: Any) -> Any: ...
    def _restart(self) -> None:
        """Begins an attempt at the batch, with the same draws as any other."""
    def _make_plainly(self, listed: list[Any]) -> Any: ...
