"""Making a batch from its indices, and leaving out the samples that fail."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from loaderpool import _random, _tree
from loaderpool._fetch import COLLATE, FETCH, Fetcher
from loaderpool._native.board import Cursor
from loaderpool._native.process import add_signal_stack
from loaderpool._protocol import Begin, Kind
from loaderpool._threads import FetchThreads


class _Transformed:
    """A Feed's items are the keys of this dataset."""

    def __init__(self, transform: Callable[[Any], Any], may_retry: bool) -> None:
        self._transform = transform
        self._may_retry = may_retry

    def __getitem__(self, item: Any) -> Any:
        # A transform may work in place, and a retry mustn't see the result.
        return self._transform(_tree.duplicate(item) if self._may_retry else item)


class MapFetcher(Fetcher):
    _threads: FetchThreads | None = None

    def begin(self, begin: Begin) -> None:
        super().begin(begin)
        job = self._job
        self._dataset = _Transformed(job.dataset.transform, begin.may_skip) if job.kind is Kind.FEED else job.dataset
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
            # With skipping on, no single sample raised this. See whether any fails alone.
            omit = {*omit, *(self.notes.skipped if self.notes else ())}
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
        self._board.stage = FETCH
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
                self._board.stage = COLLATE
                return self._collator.collate(samples, [indices[offset] for offset in offsets])
            kept: list[Any] = []
            builder = self._collator.start(len(offsets), kept)
            fetch = self._fetch_in_turn if self._job.threads == 1 else self._fetch_together
            for offset, sample in fetch(listed, offsets):
                kept.append(indices[offset])
                self._board.stage = COLLATE
                builder.add(sample)
            self.samples = len(kept)
            if not kept:
                return None
        if self._cursor.slow:
            self._note_slow(self._cursor.slow)
        return builder.result()

    def _fetch_in_turn(self, listed: list[Any], offsets: list[int]) -> Iterator[tuple[int, Any]]:
        for offset in offsets:
            try:
                sample = self._cursor.fetch(self._dataset, listed[offset], offset)
            except Exception as error:
                self._skip_or_raise(offset, error)
            else:
                yield offset, sample

    def _fetch_together(self, listed: list[Any], offsets: list[int]) -> Iterator[tuple[int, Any]]:
        if self._threads is None:
            self._threads = FetchThreads(self._job.threads, self._board, self._prepare_thread)
        outcomes = self._threads.run([partial(self._fetch_on_thread, listed[offset], offset) for offset in offsets])
        for offset, (sample, error) in zip(offsets, outcomes):
            if error is None:
                yield offset, sample
            else:
                self._board.stage = FETCH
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
                self._board.stage, self._cursor.offset = FETCH, offset
                samples = self._getitems([key]) if self._getitems else [self._dataset[key]]
                self._board.stage = COLLATE
                self._job.collate_fn(samples if self._job.batched else samples[0])
            except Exception as error:
                self._note().skipped[offset] = self.annotate(error)
                bad.append(offset)
        self._board.stage, self._cursor.offset = stage, -1
        return bad
