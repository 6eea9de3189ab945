"""Making the next batch of a stream, and reading a Feed's source."""

from collections.abc import Collection
from typing import Any

import numpy as np

from loaderpool import _info, _random, _tree
from loaderpool._fetch import COLLATE, Fetcher, Reserve
from loaderpool._fetch_map import MapFetcher
from loaderpool._native.board import Board
from loaderpool._native.keys import derive
from loaderpool._protocol import Begin, Job, Kind, Stage
from loaderpool._stateful import Pass


class StreamEnded(Exception):
    pass


class StreamFetcher(Fetcher):
    _passes = 0
    _batch_rng: np.random.Generator | None = None

    def begin(self, begin: Begin) -> None:
        super().begin(begin)
        self._passes = self._passes + 1 if begin.keys is None else 0  # a keyed epoch has a key of its own
        self._size = self._job.batch_size or 1
        self._ended = begin.mark.ended
        self._first = True
        self._batches = begin.mark.batches
        self.seeder = None if begin.keys is None else _random.Seeder(begin.keys.stream(self._stream))
        if self._ended:
            return
        self._board.stage = Stage.FETCH
        self._reseed(0)
        self._pass = Pass(self._open(), begin.mark.snapshot)
        self._items = self._pass.items()
        if begin.mark.snapshot is None:
            self._read_forward(begin.mark.batches)

    def _open(self) -> Any:
        return self._job.dataset

    def rng(self) -> np.random.Generator:
        # Reading forward doesn't collate, so collating mustn't draw from the stream's generator.
        if self._board.stage != COLLATE:
            return self.worker_rng()
        if self._batch_rng is None:
            self._batch_rng = _random.generator_for(derive(self._worker_key, self._passes, self._batches))
        return self._batch_rng

    def _reseed(self, step: int) -> None:
        if self.seeder is not None:
            self.seeder.seed(step)

    def _read_forward(self, batches: int) -> None:
        for number in range(batches):
            self._reseed(number + 1)
            if not self._cursor.read_run(self._items, self._size, id):
                raise ValueError(f"The stream ended after {number} batches, but the loaded state is at {batches}.")
            self._cursor.slow.clear()
            self._first = False

    def load(self, number: int, place: int, keys: Any, omit: Collection[int], probe: bool) -> Any:
        self.notes = self._batch_rng = None
        if self._ended:
            raise StreamEnded
        first, self._first = self._first, False
        # A stream that resumes from its own state starts over in this read, and may shuffle as it did at first.
        self._reseed(1 if first else self._batches + 1)
        self._batches += 1
        builder = self._start()
        self.samples = self._cursor.read_run(self._items, self._size, builder.add)
        if first:
            self._pass.after_first_read()
        self._ended = self.samples < self._size
        if not self.samples or (self._ended and self._job.drop_last):
            raise StreamEnded
        if self._cursor.slow:
            self._note_slow(self._cursor.slow, (self._batches - 1) * self._size)
        snapshot = self._pass.snapshot()
        if snapshot is not None or self._pass.no_snapshot_because:
            notes = self._note()
            notes.snapshot, notes.no_snapshot_because = snapshot, self._pass.no_snapshot_because
        if self._ended:
            self._note().last = True
        if first and self._job.num_workers > 1 and not _info.was_asked():
            self._note().unsplit = True
        self._board.stage = COLLATE
        return builder.result()

    def _start(self) -> Any:
        return self._collator.start(self._size, None)


class _Items:
    def __init__(self, batched: bool) -> None:
        self._items: list[Any] = []
        self._batched = batched

    def add(self, item: Any) -> None:
        self._items.append(_tree.duplicate(item))

    def result(self) -> Any:
        return self._items if self._batched else self._items[0]


class Feeder(StreamFetcher):
    """Reads a Feed's source. Its batches are the raw items, which become the other workers' keys."""

    def _open(self) -> Any:
        return self._job.dataset.source()

    def _start(self) -> Any:
        return _Items(self._job.batched)


def make_fetcher(job: Job, worker: int, board: Board, reserve: Reserve) -> Fetcher:
    if job.kind is Kind.STREAM:
        return StreamFetcher(job, worker, board, reserve)
    return (Feeder if worker == job.makers else MapFetcher)(job, worker, board, reserve)
