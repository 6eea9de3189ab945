"""The keyed order of an epoch: its keys, its shuffle, and its division into batches and ranks.

What a seed gives is a promise, so none of the numbers here may ever change.
"""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

from loaderpool._checks import whole_number
from loaderpool._native.keys import Permutation, derive

_SHUFFLE, _BATCH, _SAMPLE, _WORKER, _SAMPLER, _STREAM, _BATCH_RNG = range(7)


@dataclass(frozen=True)
class EpochKeys:
    seed: int
    epoch: int
    rank: int
    sharded: bool  # places then count the samples of all ranks

    def base_seed(self) -> int:
        return derive(self.seed, _WORKER, self.epoch, self.rank) >> 2

    def batches(self) -> int:
        return derive(self.seed, _BATCH, self.epoch, self.rank)

    def stream(self, worker: int) -> int:
        return derive(self.seed, _STREAM, self.epoch, self.rank, worker)

    def sampler(self, same_on_all_ranks: bool) -> int:
        return derive(self.seed, _SAMPLER, self.epoch, 0 if same_on_all_ranks else self.rank)

    def batch_rng(self, number: int) -> int:
        return derive(self.seed, _BATCH_RNG, self.epoch, self.rank, number)

    def sample_rng(self, place: int) -> int:
        return derive(self.seed, _SAMPLE, self.epoch, 0 if self.sharded else self.rank, place)


class _Identity:
    def between(self, start: int, stop: int) -> list[int]:
        return list(range(start, stop))


class KeyedOrder:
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

    def _indices(self) -> Permutation | _Identity:
        epoch = self._lap if self._being_read else self.epoch
        return Permutation(derive(self.seed, _SHUFFLE, epoch), len(self)) if self.shuffle else _Identity()

    def __iter__(self) -> Iterator[int]:
        indices, size = self._indices(), len(self)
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

    def steps(self, place: int = 0) -> int:
        """How many steps remain. Raises if one of their batches would be empty."""
        left = self.size - place
        full, rest = divmod(left, self.batch_size * self.world)
        if self.drop_last or not rest:
            return full
        if left < (full + 1) * self.world or (full and self.batch_size * self.world + rest < 2 * self.world):
            raise ValueError(
                f"shard: {left} samples in batches of {self.batch_size} can't give each of {self.world} ranks the "
                "same number of batches without an empty one. Set drop_last=True, or use a larger batch_size."
            )
        return full + 1

    def step(self, place: int) -> tuple[int, int, int] | None:
        """The start and stop of this rank's batch, and the place of the next step."""
        left, whole = self.size - place, self.batch_size * self.world
        if left <= 0 or (self.drop_last and left < whole):
            return None
        if left >= (whole if self.drop_last or self.world == 1 else 2 * whole):
            start = place + self.rank * self.batch_size
            return start, start + self.batch_size, place + whole
        each, extra = divmod(left, self.world if left <= whole else 2 * self.world)
        extra = min(extra, self.world)
        start = place + self.rank * each + min(self.rank, extra)
        return start, start + each + (self.rank < extra), place + each * self.world + extra


class Batches:
    """`Loader.batch_sampler`: the batches of this rank."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool, shard: tuple[int, int]) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._shard = shard

    def _layout(self) -> Layout:
        return Layout(len(self.sampler), self.batch_size, self.drop_last, *self._shard)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        if isinstance(self.sampler, KeyedOrder):
            layout, indices, place = self._layout(), self.sampler._indices(), 0
            while step := layout.step(place):
                start, stop, place = step
                yield indices.between(start, stop)
        else:
            items = iter(self.sampler)
            while len(batch := list(islice(items, self.batch_size))) >= (self.batch_size if self.drop_last else 1):
                yield batch

    def __len__(self) -> int:
        return self._layout().steps()
