from typing import Any

from loaderpool._native.indices import IndexReader
from loaderpool._native.tasks import Task

ABRIDGED: int  # is set in a digest's second number once there has been a long key

def extend_by_long_key(digest: tuple[int, int], key: Any) -> tuple[int, int] | None:
    """For a batch of one key that holds many integers, of which a few count. None for any other key."""

class Ledger:
    """A subclass has `_draw()`, and `_stop_at(error)` for when that raises."""

    exhausted: bool
    _head: Any
    _waiting: dict[int, Any]
    _done: list[tuple[int, int]]
    def _draw_quickly(self, reader: IndexReader | None, sizer: Any, digests: bool) -> None:
        """From now on, `sizer.batch_size` plain ints from `reader` make a batch, or one does if `sizer` is None.

        So does a long key then. Anything else is put back, and left to `_draw`.
        """
    def pull(self) -> Task | None: ...
    def delivered(self, task: Task, notes: Any) -> None: ...
