"""The keyed order of an epoch: its shuffle, and its division into batches and ranks.

What a seed gives is a promise, so none of the numbers here may ever change.
"""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from loaderpool._errors import log_warning
from loaderpool._native.indices import Indices
from loaderpool._native.keys import Permutation, derive
from loaderpool._options import whole_number
from loaderpool._random import SHUFFLE


class _Identity:
    def between(self, start: int, stop: int) -> Indices:
        return Indices(np.arange(start, stop, dtype=np.int64).tobytes())


class KeyedSampler:
    """A keyed loader's own sampler. It gives the order of all ranks together."""

    def __init__(self, data_source: Sized, seed: int, shuffle: bool) -> None:
        self.data_source = data_source
        self.seed = seed
        self.shuffle = shuffle
        self.epoch = 0
        self._requests = 0  # lets a loader see a call of set_epoch that repeats the number
        # A wrapper that repeats us for ever must get a new order each time round.
        self._being_read = False
        self._lap = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole_number("epoch", epoch)
        self._requests += 1

    def _indices(self, size: int, epoch: int | None = None) -> Permutation | _Identity:
        if epoch is None:
            epoch = self._lap if self._being_read else self.epoch
        return Permutation(derive(self.seed, SHUFFLE, epoch), size) if self.shuffle else _Identity()

    def __iter__(self) -> Iterator[int]:
        indices = self._indices(size := len(self))
        for start in range(0, size, 1024):
            yield from indices.between(start, min(start + 1024, size))
        self._lap += self._being_read

    def __len__(self) -> int:
        return len(self.data_source)


@dataclass(frozen=True)
class Layout:
    """Divides the places of an epoch among steps and ranks.

    A step depends only on the place where it starts, so any number of ranks can go on from any step.
    """

    size: int
    batch_size: int
    drop_last: bool
    rank: int = 0
    world: int = 1

    def left_out(self, place: int = 0) -> int:
        """How many places from there on no rank gets, because they can't give each rank a batch."""
        left = self.size - place
        if self.drop_last or left <= 0:
            return 0
        return left % self.world if self.batch_size == 1 or left < self.world else 0

    def check(self) -> None:
        """A resume may leave samples out once, but no settings should do so in every epoch."""
        if self.left_out():
            raise ValueError(
                f"shard: {self.size} samples in batches of {self.batch_size} can't give each of {self.world} ranks the "
                "same number of batches without an empty one. Set drop_last=True, or use a larger batch_size."
            )

    def steps(self, place: int = 0) -> int:
        """How many remain."""
        full, rest = divmod(max(self.size - place, 0), self.batch_size * self.world)
        return full + bool(rest and not self.drop_last and not self.left_out(place))

    def place_after(self, steps: int, place: int = 0) -> int:
        whole = self.batch_size * self.world
        skipped = max(0, min(steps, (self.size - place) // whole - 2))  # the last ones may be smaller
        place += skipped * whole
        for _ in range(min(steps - skipped, 4)):
            place = step[2] if (step := self.step(place)) else self.size
        return place

    def step(self, place: int) -> tuple[int, int, int] | None:
        """The start and stop of this rank's batch, and the place of the next step."""
        left, whole = self.size - place, self.batch_size * self.world
        if left < (whole if self.drop_last else self.world):
            return None
        if left >= (whole if self.drop_last or 1 in (self.world, self.batch_size) else 2 * whole):
            start = place + self.rank * self.batch_size
            return start, start + self.batch_size, place + whole
        each, extra = divmod(left, self.world if left <= whole else 2 * self.world)
        extra = min(extra, self.world)
        start = place + self.rank * each + min(self.rank, extra)
        return start, start + each + (self.rank < extra), place + each * self.world + extra


def log_left_out(count: int, what: str, ranks: int) -> None:
    if count:
        message = "The epoch's last %d %s are left out, since they are too few to give each of %d ranks a batch."
        log_warning(message, count, what, ranks)


class Batches:
    """`Loader.batch_sampler`: the batches of this rank."""

    def __init__(
        self, sampler: Iterable[Any], batch_size: int, drop_last: bool, shard: tuple[int, int] = (0, 1)
    ) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._shard = shard

    def _layout(self) -> Layout:
        return Layout(len(self.sampler), self.batch_size, self.drop_last, *self._shard)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        if isinstance(self.sampler, KeyedSampler):
            layout, indices, place = self._layout(), self.sampler._indices(len(self.sampler)), 0
            while step := layout.step(place):
                start, stop, place = step
                yield indices.between(start, stop).tolist()
        elif self._shard[1] > 1:
            order, place = list(self.sampler), 0
            while step := Layout(len(order), self.batch_size, self.drop_last, *self._shard).step(place):
                start, stop, place = step
                yield order[start:stop]
        else:
            items = iter(self.sampler)
            while len(batch := list(islice(items, self.batch_size))) >= (self.batch_size if self.drop_last else 1):
                yield batch

    def __len__(self) -> int:
        return self._layout().steps()
