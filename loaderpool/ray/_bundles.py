"""How many tasks go in one call. A call costs Ray milliseconds, which is more than many a batch does."""

_MOST_TASKS = 32
MOST_BYTES = 8 << 20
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
