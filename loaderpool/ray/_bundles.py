"""How many tasks go in one call. A call costs Ray milliseconds, which is more than many a batch does.

With a seed, each worker has three bundles in flight: up to about a hundred tasks. Without one, reading further ahead
could change the sampler's draws, so there are bundles only if the user raises `prefetch_factor`.

If the batches turn slow or large, a bundle comes back in parts. The tasks that a worker has stay with it, so for that
long the work is less evenly spread. Memory stays bounded, since each step waits for the next: the training process asks
for no further part while it has `MOST_WAITING` bytes of that worker's, and an actor that has as many feeds its worker
no further task.
"""

_MOST_TASKS = 32
MOST_BYTES = 8 << 20
MOST_WAITING = 2 * MOST_BYTES
_MOST_NS = 40_000_000  # of a worker's time, since a bundle's first batch waits for its last
LONGEST_HOLD = 0.1  # seconds that it waits if the others take longer than was foreseen
_WEIGHT = 0.1  # of the latest batch


class BundleSize:
    """Starts at one, and follows the batches' mean size and cost."""

    def __init__(self) -> None:
        self._share = 1.0  # of a bundle that one batch fills

    def note(self, size: int, busy_ns: int) -> None:
        share = min(1.0, max(size / MOST_BYTES, busy_ns / _MOST_NS, 1 / _MOST_TASKS))
        self._share += _WEIGHT * (share - self._share)

    @property
    def tasks(self) -> int:
        return round(1 / self._share)
