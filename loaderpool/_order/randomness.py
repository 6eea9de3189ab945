"""Where an epoch's randomness comes from. Stock mode's answer is torch's, and lives with DataLoader."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar, TypeVar

from loaderpool._marks import Draws, Start
from loaderpool._random import Seeds, generators

from .checkpoint import Checkpoint, Position
from .epochs import Upcoming
from .rng_log import RngLog
from .source import EpochOrder, LogMaker, Source

_T = TypeVar("_T")

_UNKNOWN_SAMPLER = (
    "The sampler ({}) draws from a global generator, and with a seed on several ranks the loader can't know whether "
    "the ranks should draw the same. If each takes its part of one shuffle, pass shard=(0, 1) and the same seed on "
    "all. If each draws samples of its own, pass shard=(0, 1) and a seed for each rank, such as seed + rank."
)


class Randomness(ABC):
    mode: ClassVar[str]
    promises_resume: ClassVar[bool]  # or else a state may have been saved and loaded without the user's asking
    seed: int | None = None

    @abstractmethod
    def starts_at_once(self, source: Source) -> bool:
        """Whether prefetching begins in iter(), or waits for the first next()."""

    @abstractmethod
    def open(
        self, source: Source, upcoming: Upcoming, running: Seeds | None, open_order: Callable[[LogMaker], EpochOrder]
    ) -> tuple[Seeds, EpochOrder]:
        """`running` are the seeds of workers that have been seeded already."""

    @abstractmethod
    def log(self, source: Source, start: Start) -> RngLog:
        """For reading a past epoch's sampler again. It leaves the global generators alone."""

    def save(self, source: Source, position: Position) -> Draws:
        """The global generators that later epochs depend on."""
        return {}

    def load(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Takes back what `save` gave."""

    def after(self, loaded: Checkpoint) -> "Randomness":
        """For the epoch that follows a load, which may have come after iter()."""
        return self


class KeyedRandomness(Randomness):
    """Every draw is a function of the seed and the epoch."""

    mode = "keyed"
    promises_resume = True
    seed: int

    def __init__(self, seed: int) -> None:
        self.seed = seed % 2**64

    def starts_at_once(self, source: Source) -> bool:
        return not source.used_up_by_reading  # a late set_epoch would lose what had been read

    def after(self, loaded: Checkpoint) -> Randomness:
        return KeyedRandomness(loaded.identity.seed or 0)  # a Loader that drew its seed takes the state's

    def open(
        self, source: Source, upcoming: Upcoming, running: Seeds | None, open_order: Callable[[LogMaker], EpochOrder]
    ) -> tuple[Seeds, EpochOrder]:
        return source.seeds(self.seed, upcoming.epoch), open_order(partial(self.log, source))

    def log(self, source: Source, start: Start) -> RngLog:
        return _KeyedLog(source, start, self.seed)


class _KeyedLog(RngLog):
    repeatable = True

    def __init__(self, source: Source, start: Start, seed: int) -> None:
        super().__init__(samplers := source.samplers, start)
        is_alone = source.world_size == 1 or source.inputs.shard is not None
        ranks_agree = is_alone or samplers.rank is not None
        self._may_draw = ranks_agree or samplers.only_draws
        self._seeder = source.seeds(seed, start.epoch).for_sampler(ranks_agree)

    def read(self, number: int, first: bool, action: Callable[[], _T]) -> _T:
        with generators.preserved():
            # A sampler that resumes from its own state shuffles again in its first read, as it did then.
            self._seeder.seed(0 if first else number)
            try:
                for sampler in self._samplers.keyed:
                    sampler._being_read = True
                seeded, result = self._may_draw or generators.fingerprint(), super().read(number, first, action)
                if not self._may_draw and generators.fingerprint() != seeded:
                    raise ValueError(_UNKNOWN_SAMPLER.format(type(self._samplers[0]).__name__))
                return result
            finally:
                for sampler in self._samplers.keyed:
                    sampler._being_read = False
