from collections.abc import Callable
from typing import Any

from loaderpool._native.scheduler import Scheduler
from loaderpool._native.tasks import Task

END: object  # what `next` returns after the last batch

class Totals:
    batches: int
    samples: int
    busy_ns: list[int]
    fetch_ns: int
    load_ns: int
    started: float  # by `perf_counter`, which is CLOCK_MONOTONIC
    waited: float
    first_wait: float  # the part of it before the first batch
    sampling: float  # seconds spent getting tasks from the order

class Flow:
    """A subclass has `refusal`, `_finish`, `_read_notes` and the methods that start with `_on_`."""

    pool: Any
    mid_step: bool  # an exception, such as KeyboardInterrupt, would now leave the bookkeeping half done
    answered: bool  # the epoch has given a batch, a batch's error or its end
    leads: bool  # its epoch is the one that the loader's state is of
    _inbox: Any
    _order: Any
    _epoch: Any
    _transfer: Any
    _latest: list[Any]  # gets the epoch and the task of each batch that is delivered
    _ended_by: object  # END, or the error that ended the epoch
    _scheduler: Scheduler
    _counters: Any
    _due: Task | None  # out of the scheduler, and not yet delivered
    _failed: Task | None
    _makers: int
    _least_depth: int  # to which the pool's `extra_tasks` are added, or 0 if the depth is fixed
    _pid: int  # of the process that made it
    _slice: float
    _looked: float
    _prefetches: bool
    _looks_ahead: bool  # `_on_all_sent` is wanted
    def next(self) -> Any:
        """The due batch, or END. It stays due until the Stepper has handed it to the loop."""
    def preview(
        self,
        is_enough: Callable[[list[Task]], bool],
        is_last: Callable[[Task], bool] | None = None,
        patience: float = 0.0,
    ) -> list[Task]:
        """Waits for tasks until they are enough, or the order gives no more just now. They stay undelivered.

        Out of order, one worker could run ahead without end, so it gets no task after the one that `is_last`. With
        `patience`, each task but the first is awaited for that many seconds, or as long as those before it took.
        """
    def _fill(self) -> None:
        """Sends as many tasks as the scheduler has room for."""

class Stepper:
    """A subclass has the methods that `__next__` calls for all that is rare."""

    _pipeline: Any
    _lock: Any
    _unread: bool  # the next batch is the epoch's first
    _is_watched: Callable[[], bool] | None  # says whether `_prepare_watched` takes the place of `_prepare`
    def __next__(self) -> Any: ...
    def _prepare(self) -> Any:
        """All of `__next__` but counting the batch as delivered."""
