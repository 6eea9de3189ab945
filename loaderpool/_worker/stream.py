"""Making the next batch of a stream, and reporting the mark from which a resume finds the same place."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from loaderpool._batch import Builder
from loaderpool._changes import ChangeWatch
from loaderpool._marks import stateful
from loaderpool._native.board import Abandoned
from loaderpool._native.keys import derive
from loaderpool._protocol import READ_ALONE, EpochStart, Task, worker_info
from loaderpool._random import generators

from .fetcher import COLLATE, FETCH, Fetcher
from .stream_cursor import Add, StreamCursor
from .stream_draws import StreamDraws
from .unsplit import EvidenceCollector, is_seeding


class StreamEnded(Exception):
    pass


class StreamFetcher(Fetcher):
    must_split = True
    _number = 0
    _was_changed = False
    _evidence: EvidenceCollector | None = None
    _cursor: StreamCursor | None = None
    _batch_rng: np.random.Generator | None = None

    def begin(self, start: EpochStart) -> None:
        self.close()
        super().begin(start)
        seeded, mark = start.seeds.repeatable, start.mark
        self.passes = 0 if seeded else self.passes + 1  # a keyed epoch has a key of its own
        self._size = self.options.batch_size or 1
        self._failure = mark.failures[-1] if mark.failures else None
        self.seeder = start.seeds.for_stream(self.stream_number(), self.spec.roots)
        if mark.ended:
            return
        if self.reserve is not None:
            self.find_shortcuts(None)
        self._count_readers(1 if start.reads_alone else self.options.num_workers, is_at_start=not mark.batches)
        self.board.enter(FETCH)
        self._is_repeating = True
        self.seeder.seed(0)
        stream = self._iterable()
        draws = StreamDraws(self.worker_rng(), seeded, shared=self.reserve is None and not seeded)
        self._cursor = cursor = StreamCursor(stream, self._size, weakref.proxy(self), draws)
        before = stateful.epoch_of(stream)
        cursor.start(mark)
        self._is_repeating = False
        if not mark.batches and mark.anchor.snapshot and stateful.carries_state(stream):
            # What the last pass left may include an epoch, which the user has since moved on.
            moved_on = before is not None and before > (stateful.epoch_of(stream) or 0)
            if (start.named or moved_on) and hasattr(stream, "set_epoch"):
                stream.set_epoch(start.dataset_epoch if start.named else before)
        cursor.items()

    @contextmanager
    def around_worker_init(self, start: EpochStart) -> Iterator[None]:
        """A worker_init_fn that changes more in the stream than its seeds may have given it a part."""
        options = self.spec.options
        if not (self.is_worker and options.worker_init_fn and options.num_workers > 1):
            yield
            return
        (before := ChangeWatch({"dataset": self.spec.dataset}, forks=True)).arm()
        yield
        self._was_changed = any(not is_seeding(change) for change in before.changes())

    def _count_readers(self, readers: int, is_at_start: bool) -> None:
        self._evidence = None
        if self.is_worker and self.reserve is not None:
            worker_info.count_workers(readers)
            if readers > 1:
                compares = is_at_start and not self._was_changed
                self._evidence = EvidenceCollector(self.spec.dataset, compares, self.options.worker_init_fn is not None)

    def _iterable(self) -> Any:
        return self.spec.dataset

    def _builder(self) -> Builder:
        return self.collator.start(self._size, None)

    def close(self) -> None:
        old, self._cursor = self._cursor, None
        if old is not None:
            old.close()

    def rng(self) -> np.random.Generator:
        # Reading forward needn't collate, so collating mustn't draw from the stream's generator.
        if self.board.phase != COLLATE:
            return self.worker_rng()
        if self._batch_rng is None:
            self._batch_rng = generators.generator_for(derive(self.worker_key, self.passes, self._number))
        return self._batch_rng

    def start_batch(self, number: int, seeded_as: int) -> None:
        self._number, self._batch_rng = number, None
        if self._is_repeating:
            self.board.steps += 1  # which a timeout counts as progress
        self.lane.begin_batch()
        self.seeder.seed(seeded_as)

    def read_run(self, items: Any, count: int, add: Add) -> int:
        return self.lane.read_run(items, count, add)

    def builder_to_repeat(self) -> Builder | None:
        return None if self.seeds.repeatable else self._builder()

    def load(self, task: Task, indices: Any) -> Any:
        if (cursor := self._cursor) is None:
            self._note_end()
            raise StreamEnded
        if indices == READ_ALONE:
            self._count_readers(1, is_at_start=False)
        if cursor.warnings or cursor.anew:
            self.note().warnings += cursor.warnings
            self.note().anew, cursor.anew, cursor.warnings = cursor.anew, None, []
        if is_live := self.reserve is None and cursor.stateful:
            self.note().live = cursor
        if (shortcut := self.shortcut) is not None:
            shortcut.samples((), lambda offset: None, False)
        builder = self._builder()
        evidence = self._evidence if self._evidence and self._evidence.is_comparing and not worker_info.asked else None
        try:
            follows_failure = self._failure is not None and self._failure[::2] == (cursor.batches, 0)
            prepare = self._identify_item_after_failure if follows_failure else None
            self.samples = cursor.read(
                evidence.noting(builder.add) if evidence else builder.add, task.wants_snapshot, prepare
            )
            if self.samples < self._size:
                cursor.end(carries_over=self.options.keeps_dataset and self.is_worker)
                self.close()
                if not self.samples or self.options.drop_last:
                    raise StreamEnded
            cursor.resting = is_live and self._cursor is not None
            batch = self._collate(builder)
            if evidence is not None and not worker_info.asked:
                self.note().unasked = evidence.of_batch(batch, self.samples)
            return batch
        except StreamEnded:
            self._note_end()
            raise
        except Abandoned:
            raise
        except BaseException:
            self._note_failure(cursor)
            raise
        finally:
            if shortcut is not None:
                shortcut.tell(self.note)
                self.shortcut = None if shortcut.is_idle else shortcut
            if self._evidence is not None and worker_info.asked:
                self._evidence, self.note().has_asked = None, True
            if cursor.changed:
                self.note().mark, cursor.changed = cursor.mark, False

    def _note_end(self) -> None:
        if self._evidence is not None and not worker_info.asked:
            self.note().unasked = self._evidence.at_end()

    def _collate(self, builder: Builder) -> Any:
        if self.lane.slow:
            self.note_slow((self._number - 1) * self._size)
        self.board.enter(COLLATE)
        return builder.result()

    def _note_failure(self, cursor: StreamCursor) -> None:
        if cursor.mark.ended:
            return
        in_stream = self.board.phase == FETCH
        taken = max(self.lane.taken + in_stream, 1)
        self._report_failure((self._number, taken, 0 if in_stream else -1))
        if cursor.stateful:
            cursor.set_anchor(after_failure=True)

    def _report_failure(self, failure: tuple[int, int, int]) -> None:
        self._failure = failure
        self.note().failures.append(failure)

    def _identify_item_after_failure(self) -> None:
        assert self._failure is not None and self._cursor is not None
        self.lane.taken = 0
        self._report_failure((*self._failure[:2], self._cursor.digest_of_next()))
