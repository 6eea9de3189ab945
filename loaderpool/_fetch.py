"""Making one batch from a dataset. The same code runs in a worker and, without workers, in the loop."""

import heapq
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from loaderpool import _info, _random, _tree
from loaderpool._collate import Collator
from loaderpool._errors import add_note, explain_limit
from loaderpool._messages import activity
from loaderpool._native.board import Board, Cursor
from loaderpool._native.keys import derive
from loaderpool._native.memory import Region
from loaderpool._native.process import add_signal_stack
from loaderpool._protocol import Begin, Job, Kind, Notes, Stage
from loaderpool._stateful import Pass
from loaderpool._stats import SLOWEST_KEPT
from loaderpool._threads import FetchThreads

Reserve = Callable[[int], Region | None] | None
_COLLATE = int(Stage.COLLATE)


class StreamEnded(Exception):
    pass


class Fetcher:
    """`reserve` gives shared memory to collate into; None means that this is the main process."""

    def __init__(self, job: Job, worker: int, board: Board, reserve: Reserve) -> None:
        self._job = job
        self._worker = worker
        # A feeder's number depends on num_workers, and its draws mustn't.
        self._stream = 2**32 if isinstance(self, Feeder) else worker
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
        if isinstance(error, StopIteration):
            cause, error = error, RuntimeError("StopIteration was raised, which would have ended the epoch silently.")
            error.__cause__ = cause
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


class _Transformed:
    """A Feed's items are the keys of this dataset."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self._transform = transform

    def __getitem__(self, item: Any) -> Any:
        return self._transform(item)


class MapFetcher(Fetcher):
    _threads: FetchThreads | None = None

    def begin(self, begin: Begin) -> None:
        super().begin(begin)
        job = self._job
        self._dataset = _Transformed(job.dataset.transform) if job.kind is Kind.FEED else job.dataset
        self._getitems = (getattr(self._dataset, "__getitems__", None) or None) if job.batched else None
        self._keys = begin.keys
        self._may_skip = begin.may_skip
        self.seeder = None if begin.keys is None else _random.Seeder(begin.keys.batches())
        self._number = self._place = 0
        self._generators: dict[int, np.random.Generator] = {}

    def close(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.close()

    def rng(self, cursor: Cursor | None = None) -> np.random.Generator:
        if self._keys is None:
            return self.worker_rng()
        offset = (cursor or self._cursor).offset
        if offset not in self._generators:
            key = self._keys.batch_rng(self._number) if offset < 0 else self._keys.sample_rng(self._place + offset)
            self._generators[offset] = _random.generator_for(key)
        return self._generators[offset]

    def load(self, number: int, place: int, keys: Any, omit: Collection[int], probe: bool) -> Any:
        self._number, self._place, self.notes = number, place, None
        listed = [keys] if not self._job.batched else keys if type(keys) is list else list(keys)
        self._indices = range(place, place + len(listed)) if self._job.kind is Kind.FEED else listed
        if probe:
            return self._attempt(keys, listed, {*omit, *self._probe(listed, omit)})
        try:
            return self._attempt(keys, listed, omit)
        except Exception as error:
            # Skipping is on, so no single sample raised this. See whether any fails alone.
            if not self._may_skip or isinstance(error, MemoryError) or not (bad := self._probe(listed, omit)):
                raise
        return self._attempt(keys, listed, {*omit, *bad})

    def _reseed(self) -> None:
        if self.seeder is not None:
            self.seeder.seed(self._number)
            self._generators = {}

    def _attempt(self, keys: Any, listed: list[Any], omit: Collection[int]) -> Any:
        """Returns None, with no samples, if all were left out."""
        self._reseed()
        self._cursor.offset = -1
        self._board.stage = Stage.FETCH
        assert self._indices is not None
        indices = self._indices
        if not omit and not self._may_skip and self._getitems is None and self._job.threads == 1 and listed:
            builder = self._collator.start(len(listed), indices)
            self._cursor.fetch_run(self._dataset, listed, 0, len(listed), builder.add)
            self.samples = len(listed)
        else:
            offsets = [offset for offset in range(len(listed)) if offset not in omit]
            self.samples = len(offsets)
            if omit and not offsets:
                return None
            if self._getitems is not None or not listed:
                wanted = [listed[offset] for offset in offsets] if omit else keys
                samples = self._getitems(wanted) if self._getitems else []
                self._board.stage = _COLLATE
                return self._collator.collate(samples, [indices[offset] for offset in offsets])
            kept: list[Any] = []
            builder = self._collator.start(len(offsets), kept)
            fetch = self._fetch_in_turn if self._job.threads == 1 else self._fetch_together
            for offset, sample in fetch(listed, offsets):
                kept.append(indices[offset])
                self._board.stage = _COLLATE
                builder.add(sample)
            self.samples = len(kept)
            if not kept:
                return None
        if self._cursor.slow:
            self._note_slow(self._cursor.slow)
        return builder.result()

    def _fetch_in_turn(self, listed: list[Any], offsets: list[int]) -> Any:
        for offset in offsets:
            try:
                sample = self._cursor.fetch(self._dataset, listed[offset], offset)
            except Exception as error:
                self._skip_or_raise(offset, error)
            else:
                yield offset, sample

    def _fetch_together(self, listed: list[Any], offsets: list[int]) -> Any:
        if self._threads is None:
            self._threads = FetchThreads(self._job.threads, self._board, self._prepare_thread)
        outcomes = self._threads.run([partial(self._fetch_on_thread, listed[offset], offset) for offset in offsets])
        for offset, (sample, error) in zip(offsets, outcomes):
            if error is None:
                yield offset, sample
            else:
                self._board.stage = Stage.FETCH
                self._skip_or_raise(offset, error)

    def _prepare_thread(self, cursor: Cursor) -> None:
        _random.scope.source = partial(self.rng, cursor)
        if self._reserve is not None:
            add_signal_stack()

    def _fetch_on_thread(self, key: Any, offset: int, cursor: Cursor) -> Any:
        cursor.slow_from = self._cursor.slow_from
        sample = cursor.fetch(self._dataset, key, offset)
        self._cursor.slow.extend(cursor.slow)
        cursor.slow.clear()
        return sample

    def _skip_or_raise(self, offset: int, error: BaseException) -> None:
        self._cursor.offset = offset
        if not isinstance(error, Exception):
            raise error
        if not self._may_skip:
            raise self.annotate(error)
        self._note().skipped[offset] = self.annotate(error)
        self._cursor.offset = -1

    def _probe(self, listed: list[Any], omit: Collection[int]) -> list[int]:
        """Makes a batch of each sample alone, and returns the offsets of those that raise."""
        assert self._indices is not None
        stage, bad = self._board.stage, []
        self._reseed()
        for offset, key in enumerate(listed):
            if offset in omit:
                continue
            try:
                self._board.stage, self._cursor.offset = Stage.FETCH, offset
                samples = self._getitems([key]) if self._getitems else [self._dataset[key]]
                self._board.stage = _COLLATE
                self._job.collate_fn(samples if self._job.batched else samples[0])
            except Exception as error:
                self._note().skipped[offset] = self.annotate(error)
                bad.append(offset)
        self._board.stage, self._cursor.offset = stage, -1
        return bad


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
        if self._board.stage != _COLLATE:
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
        self._board.stage = _COLLATE
        return builder.result()

    def _start(self) -> Any:
        return self._collator.start(self._size, None)


class _Items:
    def __init__(self, batched: bool) -> None:
        self._items: list[Any] = []
        self._batched = batched

    def add(self, item: Any) -> None:
        self._items.append(_tree.snapshot(item))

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
    return (Feeder if worker == max(job.num_workers, 1) else MapFetcher)(job, worker, board, reserve)
