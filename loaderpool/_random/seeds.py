"""One epoch's randomness, as whoever makes its batches needs it.

What a seed gives is a promise, so none of the numbers here may ever change.

| What | Follows from the seed, the epoch, and |
|---|---|
| The global generators while a batch is made | The rank and the batch's number |
| `rng()` | The rank and the sample's place. With `shard`, only its place among all ranks' samples |

`shard=(0, 1)` leaves the rank out of both. With a sampler, a batch's draws then follow from its indices too.
"""

import random
from typing import Any, ClassVar

import numpy as np

from loaderpool._compat import framework
from loaderpool._native.keys import Permutation, derive

from .transform_seeds import find_seeders

SHUFFLE, _BATCH, _SAMPLE, _WORKER, _SAMPLER, _STREAM, _BATCH_RNG = range(7)


class Seeder:
    """Seeds the global generators for each of a run of numbered steps. This one lets them run on."""

    def seed(self, number: int) -> None:
        pass

    def seed_framework(self) -> None:
        """For when it is first imported in the middle of a step."""

    @property
    def seeds_transforms(self) -> bool:
        return False


class _KeyedSeeder(Seeder):
    def __init__(self, key: int, roots: dict[str, Any] | None = None) -> None:
        # NumPy and torch take 32 bits, where hashes would collide within one long epoch.
        # The libraries get different seeds because all three are the same Mersenne Twister.
        self._key = key
        self._numpy = Permutation(derive(key, 0, 1), 2**32)
        self._framework = Permutation(derive(key, 0, 2), 2**32)
        self._number = 0
        self._transforms = find_seeders(roots) if roots else []

    def seed(self, number: int) -> None:
        self._number = number & 0xFFFFFFFF
        random.seed(derive(self._key, 1, number))
        np.random.seed(self._numpy.at(self._number))
        self.seed_framework()
        for seed in self._transforms:
            seed(derive(self._key, 2, number))

    def seed_framework(self) -> None:
        framework().seed(self._framework.at(self._number))

    @property
    def seeds_transforms(self) -> bool:
        return bool(self._transforms)


class Seeds:
    """The interface, with stock mode's answers: each worker is seeded once, and its generators run on."""

    # Whether a batch is the same whichever worker makes it, and whenever.
    repeatable: ClassVar[bool] = False
    by_indices = False  # a batch's draws also follow from its indices, since the ranks' numbers are the same
    ranks_overlap = False  # other ranks load the same samples, and draw other numbers for them

    def __init__(self, base: int) -> None:
        self.base = base

    def seed_worker(self, worker: int) -> None:
        """Exactly as torch's workers seed `random` and NumPy."""
        random.seed(self.base + worker)
        np.random.seed(np.random.SeedSequence([worker, self.base & 0xFFFFFFFF, self.base >> 32, 0]).generate_state(4))

    def of_all_ranks(self) -> "Seeds":
        """For reading what the ranks then divide among them."""
        return self

    def for_batches(self, roots: dict[str, Any]) -> Seeder:
        """`roots` lead to the transforms that have generators of their own."""
        return Seeder()

    def for_stream(self, stream: int, roots: dict[str, Any]) -> Seeder:
        return Seeder()

    def rng_key(self, number: int, place: int | None) -> int | None:
        """Of `rng()` for the sample at `place`, or else for the batch. None means the worker's own generator."""
        return None


class KeyedSeeds(Seeds):
    """Every draw is a function of the first four. If `sharded`, places count the samples of all ranks."""

    repeatable = True

    def __init__(
        self, seed: int, epoch: int, rank: int, sharded: bool, by_indices: bool = False, ranks_overlap: bool = False
    ) -> None:
        super().__init__(derive(seed, _WORKER, epoch, rank) >> 2)
        self.by_indices, self.ranks_overlap = by_indices, ranks_overlap
        self._seed, self._epoch, self._rank, self._sharded = seed, epoch, rank, sharded

    def of_all_ranks(self) -> Seeds:
        return KeyedSeeds(self._seed, self._epoch, 0, True) if self._sharded else self

    def for_batches(self, roots: dict[str, Any]) -> Seeder:
        return _KeyedSeeder(derive(self._seed, _BATCH, self._epoch, self._rank), roots)

    def for_stream(self, stream: int, roots: dict[str, Any]) -> Seeder:
        return _KeyedSeeder(derive(self._seed, _STREAM, self._epoch, self._rank, stream), roots)

    def for_sampler(self, same_on_all_ranks: bool) -> Seeder:
        return _KeyedSeeder(derive(self._seed, _SAMPLER, self._epoch, 0 if same_on_all_ranks else self._rank))

    def rng_key(self, number: int, place: int | None) -> int:
        if place is None:
            return derive(self._seed, _BATCH_RNG, self._epoch, self._rank, number)
        return derive(self._seed, _SAMPLE, self._epoch, 0 if self._sharded else self._rank, place)
