"""What all ways of making a batch share. The same code runs in a worker and, without workers, in the loop."""

import heapq
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from loaderpool import _bridge, _random
from loaderpool._collator import Collator
from loaderpool._errors import add_note, explain_limit, loud
from loaderpool._messages import activity
from loaderpool._native.board import Board, Cursor
from loaderpool._native.keys import derive
from loaderpool._native.memory import Region
from loaderpool._protocol import Begin, Job, Notes, Stage
from loaderpool._stats import SLOWEST_KEPT

Reserve = Callable[[int], Region | None] | None
FETCH, COLLATE = int(Stage.FETCH), int(Stage.COLLATE)  # plain ints, for the hot path


class Fetcher:
    """`reserve` gives shared memory to collate into; None means that this is the main process."""

    def __init__(self, job: Job, worker: int, board: Board, reserve: Reserve) -> None:
        self._job = job
        self._worker = worker
        # A feeder's number depends on num_workers, and its draws mustn't.
        self._stream = 2**32 if worker == job.makers else worker
        self._board = board
        self._reserve = reserve
        self._cursor = Cursor(board, 0)
        self._indices: Sequence[Any] | None = None
        self._slowest: list[float] = []
        self._worker_key = 0
        self._worker_rng: np.random.Generator | None = None
        self.seeder: _random.Seeder | None = None
        # These describe the latest batch.
        self.samples = 0
        self.notes: Notes | None = None

    def begin(self, begin: Begin) -> None:
        if begin.keys is not None or not self._worker_key:  # in stock mode it runs on from epoch to epoch
            self.key_worker(begin)
        self._collator = Collator(self._job.collate_fn, self._job.batched, begin.keys is not None, self._reserve)
        self._slowest = [0.0] * SLOWEST_KEPT
        self._cursor.slow_from = 0.0

    def load(self, number: int, place: int, keys: Any, omit: Collection[int], probe: bool) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Ends any threads."""

    def seed_torch(self) -> None:
        """For when torch is first imported in the middle of a batch."""
        if _bridge.hooks() and self.seeder is not None:
            self.seeder.seed_torch()

    def key_worker(self, begin: Begin, for_init: bool = False) -> None:
        self._worker_key, self._worker_rng = derive(begin.base_seed, self._stream, for_init), None

    def worker_rng(self) -> np.random.Generator:
        if self._worker_rng is None:
            self._worker_rng = _random.generator_for(self._worker_key)
        return self._worker_rng

    def rng(self) -> np.random.Generator:
        return self.worker_rng()

    def annotate(self, error: BaseException, offset: int | None = None) -> BaseException:
        """Adds where the error happened. Returns the error to raise."""
        error = loud(error)
        if offset is None and self._cursor.offset >= 0:
            offset = self._cursor.offset
        where = "the main process" if self._reserve is None else f"DataLoader worker process {self._worker}"
        if not any(str(note).endswith(f" in {where}.") for note in getattr(error, "__notes__", ())):
            doing = activity(self._board.stage, self._indices, offset)
            add_note(error, f"Caught {type(error).__name__} {doing} in {where}.")
            explain_limit(error)
        return error

    def _note(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes

    def _note_slow(self, timed: list[tuple[float, int]], shift: int = 0) -> None:
        """Reports only what is among this worker's slowest so far, which is soon almost nothing."""
        for seconds, offset in heapq.nlargest(SLOWEST_KEPT, timed):
            if heapq.heappushpop(self._slowest, seconds) < seconds:
                self._note().slow.append((seconds, offset + shift))
        self._cursor.slow_from = self._slowest[0]
        timed.clear()
