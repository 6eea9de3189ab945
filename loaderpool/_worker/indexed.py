# cython: nonecheck=True
"""Making a batch from its indices, and leaving out the samples that fail. This file is compiled."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from loaderpool._batch import CarefulGatherer, Reserve, Reuse, is_table_of_columns
from loaderpool._compat import Parts, framework, note_file
from loaderpool._errors import add_note, clean_index, from_signal_handler, show, summary
from loaderpool._marks import digest
from loaderpool._native.board import Board, Lane
from loaderpool._native.indices import Indices
from loaderpool._native.keys import derive
from loaderpool._native.tasks import Task
from loaderpool._objects import tree
from loaderpool._protocol import EpochStart, RngHandoff, WorkerSpec
from loaderpool._random import OwnedGenerators, generators

from .fetcher import COLLATE, FETCH, Fetcher
from .reseeding import Reseeder
from .threads import FetchThreads
from .wrappers import batched_getter

_ARRAYS = "loaderpool.Arrays(**{name: table[name] for name in names})"
_RANKS_OVERLAP = (
    'Every rank of torch.distributed loads the same indices, with random numbers of its own. Pass shard="auto" to '
    "divide the samples. If the ranks should get the same batches, or you divide the data yourself, pass shard=(0, 1)."
)
_WATCHED_LOADS = 16


class IndexedFetcher(Fetcher):
    names_are_places = False  # messages name a sample by its place in the epoch, since its index is no fit name

    def __init__(self, spec: WorkerSpec, board: Board, reserve: Reserve) -> None:
        super().__init__(spec, board, reserve)
        self._threads: FetchThreads | None = None
        self._reseeder: Reseeder | None = None
        self._first_batch: Sequence[Any] | None = None  # the indices of the first that it has ever made
        self._first_number = 0
        self._tried: Task | None = None  # the shortcut has just left it

    def begin(self, start: EpochStart) -> None:
        super().begin(start)
        if self._threads is not None and self._threads.count != self.options.threads_per_worker:
            self.close()
        self._dataset, self._batched = self.indexable(), self.spec.batched
        self._getitems = batched_getter(self._dataset) if self.spec.batched else None
        self._has_parts = False
        if self._getitems is not None and (parts := framework().parts(self._dataset)) is not None:
            self._getitems, self._has_parts = None, len(parts.datasets) > 1
        self._reuses: dict[int, Reuse] = defaultdict(Reuse)  # by part
        self._may_skip = self.options.max_skips > 0
        self._is_plain = not (
            self._may_skip or self._getitems or self._has_parts or self.options.threads_per_worker > 1
        )
        self.find_shortcuts(self._dataset)
        self._samples = self._dataset  # or what stands in for it
        self._by_place = self.names_are_places
        self.seeder, self._reseeds = start.seeds.for_batches(self.spec.roots), start.seeds.repeatable
        self._loads = 0  # batches of this epoch that were made without the shortcut
        self._replays = start.replays
        if start.replays:
            self.lane.tripwire = None
        if self._reseeder and start.turns:
            self._reseeder.turns = start.turns | self._reseeder.turns
        # Only a DataLoader is warned here of ranks that overlap. A Loader has warned in iter().
        self._minds_ranks = start.seeds.by_indices or (start.seeds.ranks_overlap and self.spec.needs_framework)
        self._number = self._place = 0
        self._generators: dict[int, np.random.Generator] = {}  # that `rng()` has given in this batch, by offset

    def indexable(self) -> Any:
        return self.spec.dataset

    # The path of every batch.

    def load(self, task: Task, indices: Any) -> Any:
        tried, self._tried = self._tried, None
        if task is not tried and (batch := self._try_shortcut(task, indices)) is not None:
            return batch
        if (shortcut := self.shortcut) is None:
            return self._load_samples(task, indices)
        try:
            return self._load_samples(task, indices)
        finally:
            shortcut.tell(self.note)
            if shortcut.is_idle:
                self.shortcut, self._samples = None, self._dataset

    def _load_samples(self, task: Task, indices: Any) -> Any:
        self._loads += 1
        if self._loads == 2 and self._replays:
            return self._load_watching_generators(task, indices)
        self._number, self._place = task.number, task.place
        if type(indices) is Indices:
            indices = listed = indices.tolist()
        else:
            listed = [indices] if not self._batched else indices if type(indices) is list else list(indices)
        self.names = range(task.place, task.place + len(listed)) if self._by_place else listed
        if self._first_batch is None:
            self._first_number, self._first_batch = task.number, () if self._by_place else listed
        if self._minds_ranks:
            return self._load_among_ranks(task, indices, listed)
        if self._is_plain and listed and not (task.one_by_one or task.omit or self.shortcut):
            return self._make_plainly(listed)
        return self._load_with_care(task, indices, listed)

    def load_by_shortcut(self, task: Task, indices: Any) -> Any:
        if (batch := self._try_shortcut(task, indices)) is None:
            self._tried = task
        return batch

    def _try_shortcut(self, task: Task, indices: Any) -> Any:
        if self.shortcut is None or task.one_by_one or task.omit:
            return None
        started = perf_counter()
        if (batch := self.shortcut.batch(indices, self.note)) is not None:
            self.names = indices if self._batched else [indices]
            self.samples = len(self.names)
            self.lane.fetching += perf_counter() - started
        return batch

    def _make_plainly(self, listed: list[Any]) -> Any:
        self._restart()
        if self._batched:
            builder = self.collator.start(len(listed), self.names)
            self.lane.fetch_run(self._samples, listed, builder.add)
        else:
            single = [self.lane.fetch(self._samples, listed[0], 0)]
            self.board.enter(COLLATE)
        self.samples = len(listed)
        if self.lane.slow:
            self.note_slow()
        return builder.result() if self._batched else self.collator.finish(single, False)

    def _restart(self) -> None:
        """Begins an attempt at the batch, with the same draws as any other."""
        if self._reseeds:
            self.seeder.seed(self._number)
        if self._generators:
            self._generators = {}
        self.lane.begin_batch()
        self.board.enter(FETCH)

    # The worker's life.

    def around_worker_init(self, start: EpochStart) -> AbstractContextManager[None]:
        """A single persistent worker's generators run on from epoch to epoch, just as without workers."""
        options = self.spec.options
        if options.persistent_workers and options.num_workers == 1:
            return nullcontext()
        self._reseeder = Reseeder(self.spec.roots, self.lane, partial(self._key_for_turn, self.worker_key))
        return self._reseeder.around_worker_init(options.worker_init_fn is not None, may_have_any=start.turns != {})

    def _key_for_turn(self, worker_key: int, turn: int | None) -> int | None:
        """An epoch may have had other workers before: after a resume or a death, or in a pass that was set aside."""
        options = self.spec.options
        if options.num_workers == 1 and turn == self._first_number == 0:
            return None
        key = worker_key if turn is None else derive(turn, self.spec.id)
        return derive(key, self._first_number, options.persistent_workers)

    def around_set_epoch(self) -> AbstractContextManager[None]:
        return self._reseeder.around_set_epoch() if self._reseeder else nullcontext()

    def save_rng(self) -> RngHandoff:
        unmoved = self._reseeder.unmoved() if self._reseeder else {}
        return replace(
            super().save_rng(), first_batch=self._first_batch, first_number=self._first_number, unmoved=unmoved
        )

    def load_rng(self, handoff: RngHandoff) -> None:
        super().load_rng(handoff)
        self._first_batch, self._first_number = handoff.first_batch, handoff.first_number
        if self._reseeder:
            self._reseeder.load_rng(handoff)

    def repeat(self, indices: Any) -> None:
        if indices:
            dataset, batched = self.spec.dataset, self.spec.batched
            getitems = batched and batched_getter(dataset)
            samples = getitems(indices) if getitems else [dataset[index] for index in indices]
            self.spec.options.collate_fn(samples if batched else samples[0])

    def close(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.close()

    def rng(self, lane: Lane | None = None) -> np.random.Generator:
        offset = (lane or self.lane).offset
        if offset not in self._generators:
            key = self.seeds.rng_key(self._number, None if offset < 0 else self._place + offset)
            self._generators[offset] = self.worker_rng() if key is None else generators.generator_for(key)
        return self._generators[offset]

    def rng_for_other_threads(self) -> Any:
        return None if self.seeds.repeatable else self.worker_rng

    def annotate(self, error: BaseException) -> BaseException:
        if not self.spec.needs_framework and is_table_of_columns(self.spec.dataset):
            add_note(
                error, f"Indexing a {type(self.spec.dataset).__name__} gives columns. For its rows, use {_ARRAYS}."
            )
        if self.board.phase == FETCH:
            offset = self.lane.offset
            note_file(error, self.spec.dataset, self.names[offset] if offset >= 0 else None)
        return super().annotate(error)

    # Batches that need more care: on several ranks, with skips, with threads, or of wrapped datasets.

    def _load_among_ranks(self, task: Task, indices: Any, listed: list[Any]) -> Any:
        if self.seeds.by_indices:
            salt = digest.extend((0, 0), listed)
            self._number, self._place = derive(self._number, *salt) >> 2, derive(self._place, *salt) >> 2
            return self._load_with_care(task, indices, listed)
        self._restart()
        seeded, batch = generators.fingerprint(), self._load_with_care(task, indices, listed)
        if self._generators or self.seeder.seeds_transforms or generators.fingerprint() != seeded:
            self.note().warnings.append(_RANKS_OVERLAP)
        self._minds_ranks = self._loads < _WATCHED_LOADS
        return batch

    def _load_with_care(self, task: Task, indices: Any, listed: list[Any]) -> Any:
        omit = {*(task.omit or ())}
        if task.one_by_one:
            omit |= self._find_failing(listed, omit)
        elif self.shortcut is not None and not omit:
            found = self.shortcut.samples(listed, self._before_sample, self._getitems is None)
            self._samples = self._dataset if found is None else found
        try:
            return self._attempt(indices, listed, omit)
        except Exception as error:
            # With skipping on, no single sample raised this. See whether any fails alone.
            omit |= {*(self.notes.skipped if self.notes else ())}
            searches = self._may_blame(error) and not (task.one_by_one or isinstance(error, MemoryError))
            bad = self._find_failing(listed, omit) if searches else set()
            if not bad:
                self._explain_refusal(error, omit)
                raise
        try:
            return self._attempt(indices, listed, omit | bad)
        except Exception as error:
            self._explain_refusal(error, omit | bad)
            raise

    def _explain_refusal(self, error: Exception, omit: set[int]) -> None:
        if omit and self.board.phase == COLLATE and self.collator.stacking is None:
            first, size = min(omit), len(self.names)
            cause = self.notes and self.notes.skipped.get(first)
            add_note(
                error,
                f"collate_fn refused a shortened batch, of {size - len(omit)} samples and not {size}. max_skips had "
                f"left out sample {show(clean_index(self.names[first]))}"
                f"{f' ({summary(cause)})' if cause else ''}{', among others' * (len(omit) > 1)}. Make "
                "collate_fn accept fewer samples, or have the dataset give another in place of a bad one.",
            )

    def _load_watching_generators(self, task: Task, indices: Any) -> Any:
        """A replay's second batch. A generator that is seeded for each sample ends where it ended after the first."""
        owned = OwnedGenerators(self.spec.roots)
        states, batch = owned.states(), self._load_samples(task, indices)
        self.note().drew_from = next(iter(owned.moved_since(states)), None)
        return batch

    def _before_sample(self, offset: int) -> None:
        self.board.enter(FETCH)
        self.lane.offset = offset

    def _attempt(self, indices: Any, listed: list[Any], omit: Collection[int]) -> Any:
        """Returns None, with no samples, if all were left out."""
        if self._is_plain and listed and not omit:
            return self._make_plainly(listed)
        self._restart()
        offsets = [offset for offset in range(len(listed)) if offset not in omit] if omit else range(len(listed))
        self.samples = len(offsets)
        if omit and not offsets:
            return None
        if self._getitems is not None or not listed:
            wanted = [listed[offset] for offset in offsets] if omit else indices
            started = perf_counter()
            samples = self._getitems(wanted) if self._getitems else []
            self.lane.fetching += perf_counter() - started
            self.board.enter(COLLATE)
            return self.collator.collate(samples, [self.names[i] for i in offsets] if omit else self.names)
        kept: list[Any] = []
        builder = self.collator.start(len(offsets), kept)
        fetch = self._fetch_by_part if self._has_parts else self._fetch_in_turn
        outcomes = (fetch if self.options.threads_per_worker == 1 else self._fetch_together)(listed, offsets)
        for offset, (sample, error) in zip(offsets, outcomes):
            if error is not None:
                self._skip_or_raise(offset, error)
                continue
            kept.append(self.names[offset])
            self.board.enter(COLLATE)
            builder.add(sample)
        self.samples = len(kept)
        if not kept:
            return None
        if self.lane.slow:
            self.note_slow()
        self.board.enter(COLLATE)  # also if the last sample was skipped
        return builder.result()

    def _fetch_in_turn(self, listed: list[Any], offsets: Sequence[int]) -> Any:
        for offset in offsets:
            try:
                outcome = self.lane.fetch(self._samples, listed[offset], offset), None
            except Exception as error:
                yield None, error
            else:
                yield outcome

    def _fetch_by_part(self, listed: list[Any], offsets: Sequence[int]) -> Any:
        """One dataset after another, as their wrapper's `__getitems__` would, which decides the order of the draws."""
        datasets, join = framework().parts(self._dataset) or Parts([self._dataset], next)
        errors: dict[int, Exception] = {}
        columns = []
        for number, dataset in enumerate(datasets):
            column = CarefulGatherer(lambda values, _: values, self._reuses[number])
            for offset in offsets:
                try:
                    column.add(None if offset in errors else self.lane.fetch(dataset, listed[offset], offset))
                except Exception as error:
                    if not self._may_blame(error):
                        raise
                    errors[offset] = error
                    column.add(None)
            columns.append(column.result())
        self.lane.offset = -1
        return [(join(iter(values)), errors.get(offset)) for offset, values in zip(offsets, zip(*columns))]

    def _fetch_together(self, listed: list[Any], offsets: Sequence[int]) -> Any:
        if (threads := self._threads) is None:
            in_worker = self.reserve is not None
            threads = self._threads = FetchThreads(self.options.threads_per_worker, self.board, in_worker)
        started = perf_counter()
        outcomes = threads.run([partial(self._fetch_on_thread, listed[offset], offset) for offset in offsets])
        self.lane.fetching += perf_counter() - started
        return outcomes

    def _fetch_on_thread(self, index: Any, offset: int, lane: Lane) -> Any:
        lane.slow_from = self.lane.slow_from
        lane.begin_batch()
        generators.scope.source, generators.scope.fetcher = partial(self.rng, lane), self
        try:
            sample = lane.fetch(self._samples, index, offset)
        finally:
            generators.scope.source = generators.scope.fetcher = None  # an idle thread must not keep the dataset alive
        self.lane.slow.extend(lane.slow)
        return tree.snapshot(sample, subclasses=True)  # the thread's next sample may be made in the same buffer

    def _may_blame(self, error: BaseException) -> bool:
        """Whether it may be taken for a bad sample. In a worker, a signal handler is the dataset's own time limit."""
        in_worker = self.reserve is not None
        return self._may_skip and isinstance(error, Exception) and (in_worker or not from_signal_handler(error))

    def _skip_or_raise(self, offset: int, error: BaseException) -> None:
        self._before_sample(offset)
        if not self._may_blame(error):
            raise error
        self.note().skipped[offset] = self.annotate(error)
        self.lane.offset = -1

    def _find_failing(self, listed: list[Any], omit: Collection[int]) -> set[int]:
        """Makes a batch of each sample alone, and returns the offsets of those that are to blame."""
        phase, collated_any = self.board.phase, False
        bad: dict[int, BaseException] = {}
        refused: dict[int, BaseException] = {}
        self._restart()
        for offset, index in enumerate(listed):
            if offset in omit:
                continue
            try:
                self._before_sample(offset)
                samples = self._getitems([index]) if self._getitems else [self._dataset[index]]
                self.board.enter(COLLATE)
                self.options.collate_fn(samples if self.spec.batched else samples[0])
                collated_any = True
            except Exception as error:
                if not self._may_blame(error):
                    raise
                (bad if self.board.phase == FETCH else refused)[offset] = self.annotate(error)
        self.board.enter(phase)
        self.lane.offset = -1
        if collated_any:  # or else collate_fn may refuse any batch of one
            bad |= refused
        self.note().skipped |= bad
        return set(bad)
