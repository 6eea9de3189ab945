"""Making the next batch of a stream, and keeping the mark from which a resume finds the same place."""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from loaderpool._batch import Builder
from loaderpool._common import EpochStart, Mark, Pass, Snapshot, Task, generators, ignoring, stateful, worker_info
from loaderpool._native.board import Abandoned
from loaderpool._native.keys import derive

from .draw_trail import DrawTrail, States, get_states, set_states
from .fetcher import COLLATE, FETCH, Fetcher

_UNSPLIT = (
    "{} workers read this stream, and it never asks which worker it is in, so each item probably comes once from each. "
    "Split it with get_worker_info(), or use loaderpool.Feed."
)
_UNSURE = (
    "The stream raised before the state was saved, but not as it was read again, so it may resume an item early or "
    "late. Give it state_dict() and load_state_dict()."
)
_REPEATS = (
    "The stream repeats some batches: it goes on from {} before the loaded position. It draws both as it starts and "
    "for its items, and reading it again didn't repeat those draws. Take a state_dict() early in the run, after which "
    "all are exact."
)


class StreamEnded(Exception):
    pass


class StreamFetcher(Fetcher):
    must_split = True
    _passes = 0
    _source: Any
    _pass: Pass | None = None
    _batch_rng: np.random.Generator | None = None

    def begin(self, start: EpochStart) -> None:
        self.close()
        super().begin(start)
        self._passes = 0 if start.seeds.repeatable else self._passes + 1  # a keyed epoch has a key of its own
        self._size = self._options.batch_size or 1
        mark, self._mark = start.mark, start.mark._replace(failures=())  # the loop keeps those, and is sent each once
        self._failure = mark.failures[-1] if mark.failures else None
        self._trail: DrawTrail | None = None
        self._unread, self._warnings = True, list[str]()
        self.seeder = start.seeds.for_stream(self._stream_number(), self._spec.roots)
        if mark.ended:
            return
        self._board.phase = FETCH
        self.seeder.seed(0)
        self._source, self._batches, self._may_be_spent = self._iterable(), mark.snapshot_at[0], False
        if not self._batches and mark.snapshot is not None and not stateful.is_from_hugging_face(self._source):
            self._carry_over(mark.snapshot, start)
        if 0 < self._batches < mark.batches and mark.snapshot is not None and mark.snapshot.has_draws:
            with generators.preserved() if self._reserve is None else contextlib.nullcontext():
                self._follow_trail(mark)
        else:
            self._open(mark)
            self._read_forward(mark, {})

    def _open(self, mark: Mark) -> Pass:
        self._batches, self._unread = mark.snapshot_at[0], True
        self._pass = Pass(self._source, mark.snapshot if self._batches else None)
        self._items = self._pass.items()
        return self._pass

    def _carry_over(self, snapshot: Snapshot, start: EpochStart) -> None:
        """Loads what the last pass left. That may include an epoch, which the user has since moved on."""
        before = stateful.epoch_of(self._source)
        self._may_be_spent, self._worker_rng = stateful.load_between(self._source, snapshot), None
        moved_on = before is not None and before > (stateful.epoch_of(self._source) or 0)
        if (start.named or moved_on) and hasattr(self._source, "set_epoch"):
            self._source.set_epoch(start.dataset_epoch if start.named else before)

    def _iterable(self) -> Any:
        return self._spec.dataset

    def _builder(self) -> Builder:
        return self._collator.start(self._size, None)

    def close(self) -> None:
        old, self._pass, self._source, self._items = self._pass, None, None, iter(())
        if old is not None:
            old.close()

    def rng(self) -> np.random.Generator:
        # Reading forward needn't collate, so collating mustn't draw from the stream's generator.
        if self._board.phase != COLLATE:
            return self.worker_rng()
        if self._batch_rng is None:
            self._batch_rng = generators.generator_for(derive(self._worker_key, self._passes, self._batches))
        return self._batch_rng

    def _start_batch(self) -> None:
        # A stream that resumes from its own state starts over in its first read, and may shuffle as it did at first.
        self._batches += 1
        self._batch_rng = None
        self._cursor.begin_batch()
        self.seeder.seed(1 if self._unread else self._batches)

    def _read(self, count: int, add: Any) -> int:
        assert self._pass is not None
        try:
            taken = self._cursor.read_run(self._items, count, add)
            if not taken and self._unread and self._may_be_spent:  # that only used up the loaded position
                self._items = self._pass.again()
                return self._cursor.read_run(self._items, count, add)
            return taken
        finally:
            if self._unread:
                self._unread = False
                self._pass.after_first_read()

    def _read_forward(self, mark: Mark, before: dict[int, States]) -> None:
        """`before` has the generators as they were ahead of some of the batches."""
        failures = {number: rest for number, *rest in mark.failures}
        while self._batches < mark.batches:
            if self._batches + 1 in failures:
                self._fail_again(*failures[self._batches + 1])
            else:
                self._read_again(before.get(self._batches + 1))()

    def _read_again(self, before: States | None) -> Callable[[], object]:
        """Reads one batch, and returns what is left to do: where the generators run on, a collate_fn moves them."""
        self._start_batch()
        self._board.steps += 1  # which a timeout counts as progress
        if before is not None:
            set_states(before, self.worker_rng())
        builder = None if self._seeds.repeatable else self._builder()
        if not self._read(self._size, builder.add if builder else id):
            raise ValueError(
                f"The stream ended after {self._batches - 1} batches, but the loaded state is at "
                f"{self._mark.batches}. To start the epoch anew, call set_epoch() instead of loading the state."
            )
        return builder.result if builder else tuple

    def _follow_trail(self, mark: Mark) -> None:
        """The first read also starts the stream over. If that touches a generator, the trail's numbers are no use."""
        rng = self.worker_rng()
        as_built, at_start = Pass(self._source).snapshot_between(), get_states(rng)
        before, after_first = self._open(mark).draws
        collate = self._read_again(first := before[self._batches + 1])
        if get_states(rng) == after_first:
            collate()
            return self._read_forward(mark, before)
        set_states(at_start, rng)
        if self._reaches_snapshot_from_start(mark, as_built, first):
            return self._read_forward(mark, before)
        set_states(at_start, rng)
        self._open(mark)
        self._warnings.append(_REPEATS.format(mark.batches - self._batches))
        self._batches = mark.batches

    def _reaches_snapshot_from_start(self, mark: Mark, as_built: Snapshot | None, expected: States) -> bool:
        with ignoring(Exception):
            Pass(self._source, as_built)
            stream = self._open(Mark())
            self._read_forward(mark._replace(batches=mark.snapshot_at[0]), {})
            reached, saved = stream.snapshot(), mark.snapshot
            same_draws = self._seeds.repeatable or get_states(self.worker_rng()) == expected
            return same_draws and reached is not None and saved is not None and reached.has_states_of(saved)
        return False

    def _fail_again(self, taken: int, expected: int) -> None:
        self._start_batch()
        self._board.steps += 1
        with ignoring(Exception):
            self._read(taken, id)
            # Either the stream wasn't what failed, or it isn't known whether its failure used up an item.
            if expected >= 0 and (not expected or self._digest_of_next() != expected):
                self._warnings.append(_UNSURE)

    def _digest_of_next(self) -> int:
        assert self._pass is not None
        for item in self._items:
            self._items = chain([item], self._pass.items())
            with ignoring(Exception):
                return zlib.crc32(pickle.dumps(item, 4))
            break
        return 0

    def _draws(self) -> tuple[Any, ...]:
        return generators.fingerprint(), self._worker_rng and self._worker_rng.bit_generator.state

    def load(self, task: Task, indices: Any) -> Any:
        stream, first = self._pass, self._unread
        if stream is None:
            raise StreamEnded
        stream.resting_at = None
        if self._warnings:
            self.note().warnings += self._warnings
            self._warnings = []
        if self._reserve is None and stream.stateful:
            self.note().live = stream
        self._start_batch()
        if self._trail is not None:
            self._trail.before_read(self._batches, self.worker_rng())
        draws = stream.stateful and self._draws()
        builder = self._builder()
        try:
            self._identify_item_after_failure()
            self.samples = self._read(self._size, builder.add)
            if self.samples < self._size:
                return self._end(stream, builder)
            if stream.stateful:
                self._keep_mark(stream, first or task.wants_snapshot, drew=draws != self._draws())
            stream.resting_at = self._batches if self._reserve is None else None
            return self._collate(builder)
        except (StreamEnded, Abandoned):
            raise
        except BaseException:
            self._note_failure(stream)
            raise

    def _keep_mark(self, stream: Pass, wanted: bool, drew: bool) -> None:
        """A batch that drew can be read again only with a trail. Without one, a resume has to start after it."""
        if wanted or stream.snapshot_is_cheap or (drew if self._trail is None else self._trail.is_full):
            self._take_snapshot(stream)
        elif self._trail is not None and (snapshot := self._trail.after_read(drew, self.worker_rng())):
            self._move_mark(snapshot=snapshot)

    def _take_snapshot(self, stream: Pass) -> None:
        self._move_mark(snapshot=(snapshot := stream.snapshot()), snapshot_at=(self._batches, 0, (0, 0)))
        interleaved = self._reserve is None and not self._seeds.repeatable
        self._trail = DrawTrail(snapshot, interleaved) if DrawTrail.suits(snapshot) else None

    def _collate(self, builder: Builder) -> Any:
        if self._cursor.slow:
            self._note_slow((self._batches - 1) * self._size)
        if self._batches == 1 and self._options.num_workers > 1 and self.is_worker and not worker_info.asked:
            self.note().warnings += [] if self._spec.needs_framework else [_UNSPLIT.format(self._options.num_workers)]
        self._board.phase = COLLATE
        return builder.result()

    def _end(self, stream: Pass, builder: Builder) -> Any:
        carries_over = (
            self._options.keeps_dataset and self.is_worker and not stateful.is_from_hugging_face(self._source)
        )
        self._move_mark(ended=True, snapshot=stream.snapshot_between() if carries_over else None)
        self.close()
        if not self.samples or self._options.drop_last:
            raise StreamEnded
        return self._collate(builder)

    def _move_mark(self, **changes: Any) -> None:
        self.note().mark = self._mark = self._mark._replace(**changes)

    def _note_failure(self, stream: Pass) -> None:
        if self._mark.ended:
            return
        in_stream = self._board.phase == FETCH
        taken = max(self._cursor.taken + in_stream, 1)
        self._report_failure((self._batches, taken, 0 if in_stream else -1))
        if stream.stateful:
            self._take_snapshot(stream)

    def _report_failure(self, failure: tuple[int, int, int]) -> None:
        self._failure = failure
        self.note().failures.append(failure)

    def _identify_item_after_failure(self) -> None:
        if self._failure is not None and self._failure[::2] == (self._batches - 1, 0):
            self._cursor.taken = 0
            self._report_failure((*self._failure[:2], self._digest_of_next()))
