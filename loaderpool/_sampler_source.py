"""Tasks from any sampler. It resumes through its own state if it has one, else by being read forward."""

import sys
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from time import perf_counter
from typing import Any

from loaderpool import _random, _tree
from loaderpool._draws import FIRST, ITER, Draws
from loaderpool._order import KeyedOrder
from loaderpool._plan import Plan, length
from loaderpool._samplers import read_epoch
from loaderpool._sources import Drawn, IndexedSource, Mark
from loaderpool._state import State
from loaderpool._stateful import Pass, has_state

# Putting the caller's generators aside costs over 100 us, so a keyed sampler is read in bursts.
_BURST_BATCHES = 32
_BURST_SECONDS = 0.002
_END = object()


def _digest(keys: Sequence[Any], digest: int) -> int:
    """Keys that aren't integers count only by their number."""
    try:
        words = array("q", keys)
    except (TypeError, OverflowError):
        words = array("q", [len(keys)])
    if sys.byteorder == "big":
        words.byteswap()
    return zlib.crc32(words, digest)


class SamplerSource(IndexedSource):
    def __init__(
        self, plan: Plan, state: State | None, draws: Draws, seeder: _random.Seeder | None, after_load: bool
    ) -> None:
        self._plan = plan
        self._draws = draws
        self._seeder = seeder
        self._after_load = after_load
        self._orders = [sampler for sampler in plan.chain if isinstance(sampler, KeyedOrder)]
        self._pass = Pass(plan.sampler, state.snapshot if state else None)
        self._expected: State | None = None  # what reading forward has to arrive at
        done = [*(state.ahead if state else ()), [0, plan.skip_batches]]
        start: Mark = (0, 0, self._pass.snapshot(), 0)
        if state and state.snapshot is not None:
            start = (state.batches, state.place, state.snapshot, state.digest)
            if state.batches:
                draws.forget_own()
        elif state and state.batches:
            done.append([0, state.batches])
            self._expected = state if state.identity.rank == plan.rank and not state.finished else None
        super().__init__(start, done)
        self._head = start  # how far the sampler has been read, which in a burst is past the tail
        self._items: Iterator[Any] | None = None
        self._spent: dict[str, Any] | None = None  # once the sampler has run out, the state that it was left in
        self._burst: deque[Drawn | Exception | None] = deque()
        # What is read from a stateful sampler is gone, even if the loop breaks before it.
        self._burst_size = _BURST_BATCHES if plan.job.num_workers and not any(map(has_state, plan.chain)) else 1
        if plan.group is None and seeder is None:  # torch calls iter() at once, and the sampler may draw there
            draws.step(ITER, self._pass.items)

    @property
    def unread(self) -> bool:
        return self._items is None

    @cached_property
    def _length(self) -> int | None:
        return None if length(self._plan.sampler) is None else self._plan.batch_count()

    def position(self) -> dict[str, Any]:
        position = super().position()
        return position | self._spent if position["finished"] and self._spent else position

    def _draw(self) -> Drawn | None:
        if self._seeder is not None:
            if not self._burst:
                self._read_burst(self._seeder)
            drawn = self._burst.popleft()
            if isinstance(drawn, Exception):
                raise drawn
        elif self._items is None:
            drawn = self._draws.step(FIRST, self._read_first)
        else:
            drawn = self._draws.shadow.run(self._read)
        self.exhausted = drawn is None
        if self._expected is not None and (drawn is None or drawn[2][0] == self._expected.batches):
            expected, self._expected = self._expected, None
            if drawn is None or drawn[2][3] != expected.digest:
                warnings.warn(
                    "The sampler didn't give the indices that it gave before the state was saved, so in this epoch "
                    "some samples may repeat and others be lost. Its order should depend only on its epoch and on "
                    "draws made as it starts; otherwise give it state_dict() and load_state_dict().",
                    stacklevel=1,
                )
        return drawn

    def _read_burst(self, seeder: _random.Seeder) -> None:
        deadline = perf_counter() + _BURST_SECONDS
        with _random.preserved():
            while True:
                # A sampler that resumes from its own state shuffles again in its first read, as it did then.
                seeder.seed(0 if self._items is None else self._head[0])
                for order in self._orders:
                    order._being_read = True
                try:
                    drawn = self._draws.step(FIRST, self._read_first) if self._items is None else self._read()
                except Exception as error:
                    self._burst.append(error)
                    return
                finally:
                    for order in self._orders:
                        order._being_read = False
                self._burst.append(drawn)
                if drawn is None or len(self._burst) >= self._burst_size or perf_counter() > deadline:
                    return

    def _read_first(self) -> Drawn | None:
        self._items = self._pass.items()
        drawn = self._read()
        if drawn is None and self._after_load and not self._head[0]:
            # Some samplers reset only as they start, so the state they had between epochs says "all given".
            self._pass, self._spent = Pass(self._plan.sampler, None), None
            self._items = self._pass.items()
            drawn = self._read()
        return drawn

    def _read(self) -> Drawn | None:
        assert self._items is not None
        job, group = self._plan.job, self._plan.group
        number, place, _, digest = self._head
        if group is not None:
            keys: Any = list(islice(self._items, group))
            if len(keys) < group:
                self._spend()
                if not keys or job.drop_last:
                    return None
                self._length = number + 1
        elif (keys := next(self._items, _END)) is _END:
            self._spend()
            return None
        elif type(keys) is list or (job.batched and not (hasattr(keys, "__len__") and hasattr(keys, "__getitem__"))):
            keys = list(keys)  # the sampler may reuse it
        else:
            keys = _tree.snapshot(keys)
        listed = keys if job.batched else [keys]
        self._head = (number + 1, place + len(listed), self._pass.snapshot(), _digest(listed, digest))
        self.no_snapshot_because = self._pass.no_snapshot_because
        return keys, place, self._head

    def _spend(self) -> None:
        if self._spent is None:
            self._items = iter(())
            self._pass.forget_iterator()
            reading = read_epoch(self._plan.chain)
            epoch = None if reading is None else reading.epoch
            self._spent = {"spent": True, "snapshot": self._pass.snapshot(), "next_sampler_epoch": epoch}
