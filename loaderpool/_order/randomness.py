"""Where an epoch's randomness comes from. Stock mode's answer is torch's, and lives with DataLoader."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

from loaderpool._common import KeyedSeeds, Seeds, generators

from .checkpoint import Checkpoint
from .epochs import Upcoming
from .rng_log import RngLog
from .source import EpochOrder, Source

_T = TypeVar("_T")


class Randomness(ABC):
    mode: ClassVar[str]
    promises_resume: ClassVar[bool]  # or else a state may have been saved and loaded without the user's asking
    seed: int | None = None

    @abstractmethod
    def starts_at_once(self, source: Source) -> bool:
        """Whether prefetching begins in iter(), or waits for the first next()."""

    @abstractmethod
    def open(
        self, source: Source, upcoming: Upcoming, running: Seeds | None, open_order: Callable[[RngLog], EpochOrder]
    ) -> tuple[Seeds, EpochOrder]:
        """`running` are the seeds of workers that have been seeded already."""

    @abstractmethod
    def log(self, source: Source, epoch: int, draws: dict[str, str]) -> RngLog:
        """For reading a past epoch's sampler again. It leaves the global generators alone."""

    def save(self, source: Source, draws: dict[str, str]) -> dict[str, str]:
        """`draws`, and whatever else later epochs depend on."""
        return draws

    def load(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Takes back what `save` added."""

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

    def _seeds(self, source: Source, epoch: int) -> KeyedSeeds:
        return KeyedSeeds(self.seed, epoch, source.rank, source.inputs.shard is not None)

    def open(
        self, source: Source, upcoming: Upcoming, running: Seeds | None, open_order: Callable[[RngLog], EpochOrder]
    ) -> tuple[Seeds, EpochOrder]:
        source.samplers.stamp()  # so that setting the epoch of a mere look at the loader again starts it over
        draws = upcoming.resumed.position.draws if upcoming.resumed else {}
        return self._seeds(source, upcoming.epoch), open_order(self.log(source, upcoming.epoch, draws))

    def log(self, source: Source, epoch: int, draws: dict[str, str]) -> RngLog:
        return _KeyedLog(source, draws, self._seeds(source, epoch))


class _KeyedLog(RngLog):
    repeatable = True

    def __init__(self, source: Source, replay: dict[str, str], seeds: KeyedSeeds) -> None:
        super().__init__(source.samplers, replay)
        self._seeder = seeds.for_sampler(source.samplers.splits_ranks)

    def read(self, number: int, first: bool, action: Callable[[], _T]) -> _T:
        with generators.preserved():
            # A sampler that resumes from its own state shuffles again in its first read, as it did then.
            self._seeder.seed(0 if first else number)
            try:
                for sampler in self._samplers.keyed:
                    sampler._being_read = True
                return super().read(number, first, action)
            finally:
                for sampler in self._samplers.keyed:
                    sampler._being_read = False
