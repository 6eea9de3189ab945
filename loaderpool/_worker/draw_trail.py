"""What lets a resume read on from a stream's snapshot although the batches since have drawn random numbers.

A small state is just taken again after each such batch. For a large one that would cost far more than the batch.
"""

from typing import Any, TypeGuard

import numpy as np

from loaderpool._common import Access, Snapshot, generators

States = dict[str, Any]  # by generator

_BYTES_PER_ENTRY = 64 << 10  # of the snapshot. An entry takes about 10 kB


def _accesses(rng: np.random.Generator) -> dict[str, Access]:
    own = generators.access(rng)
    assert own is not None
    return generators.global_generators() | {"rng": own}


def get_states(rng: np.random.Generator) -> States:
    return {name: access.get() for name, access in _accesses(rng).items()}


def set_states(states: States, rng: np.random.Generator) -> None:
    for name, access in _accesses(rng).items():
        if name in states:
            access.set(states[name])


class DrawTrail:
    """The generators before and after the first batch since a snapshot. Those of later batches follow from them.

    If reads are `interleaved` with the training loop, it also has them wherever the loop has drawn in between.
    """

    def __init__(self, snapshot: Snapshot, interleaved: bool) -> None:
        self._snapshot, self._interleaved = snapshot, interleaved
        self._before: dict[int, States] = {}
        self._after_first: States | None = None
        self._left: object = None
        self._reported = 0

    @staticmethod
    def suits(snapshot: Snapshot | None) -> TypeGuard[Snapshot]:
        return snapshot is not None and snapshot.size >= _BYTES_PER_ENTRY

    @property
    def is_full(self) -> bool:
        return len(self._before) * _BYTES_PER_ENTRY > self._snapshot.size

    def before_read(self, number: int, rng: np.random.Generator) -> None:
        if not self._before or (self._interleaved and generators.fingerprint() != self._left):
            self._before[number] = get_states(rng)

    def after_read(self, drew: bool, rng: np.random.Generator) -> Snapshot | None:
        """The snapshot with this trail, if a resume needs more of it than was last returned."""
        self._after_first = self._after_first or get_states(rng)
        self._left = self._interleaved and generators.fingerprint()
        if not drew or self._reported == len(self._before):
            return None
        self._reported = len(self._before)
        return self._snapshot.with_draws((dict(self._before), self._after_first))
