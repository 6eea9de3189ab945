"""Which epoch is next. Everything that tells a sampler or a dataset its epoch, or hears of one from them, is here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from loaderpool._common import stateful

from .checkpoint import Checkpoint
from .sampler_chain import SamplerChain, SamplerEpoch, tell_epoch


@dataclass(frozen=True, eq=False)
class Upcoming:
    epoch: int
    named: bool = False  # the user asked for this epoch
    loaded: Checkpoint | None = None  # the state that it follows, even if that is in another epoch
    resumed: Checkpoint | None = None  # the same, if it goes on from that position
    tell_workers: bool = False  # the dataset has been told an epoch, and the workers' copies haven't


class EpochCounter:
    """Each iterator is the next epoch, unless the user has since named one or loaded a state."""

    def __init__(self) -> None:
        self.next = Upcoming(0)
        self.completed = -1  # the last epoch that ran to its end
        self._seen = SamplerEpoch(0, False, 0)
        self._told: int | None = None

    def sampler_epoch(self, samplers: SamplerChain) -> int | None:
        return self._told if samplers.hides_epoch else samplers.epoch

    def dataset_epoch(self, dataset: Any) -> int | None:
        """None if this loader has never told it one. The user may have done so since."""
        if self._told is None or not hasattr(dataset, "set_epoch"):
            return None
        return self._told if (own := stateful.epoch_of(dataset)) is None else own

    def set_epoch(self, samplers: SamplerChain, dataset: Any, epoch: int) -> None:
        samplers.tell(epoch)
        tell_epoch(dataset, epoch)
        self._told = epoch
        self.name(samplers, epoch, tell_workers=True)

    def name(self, samplers: SamplerChain, epoch: int, resume: bool = True, tell_workers: bool = False) -> None:
        loaded = self.next.loaded
        resumed = loaded if resume and loaded and loaded.epoch == epoch and loaded.next_epoch is None else None
        self.next = Upcoming(epoch, True, loaded, resumed, tell_workers or self.next.tell_workers)
        self.accept(samplers)

    def load(self, samplers: SamplerChain, dataset: Any, loaded: Checkpoint) -> None:
        finished = loaded.position.finished

        def restored(saved: int | None, now: int | None) -> int | None:
            # After a finished epoch, the user may already have moved on.
            return max(saved, now) if finished and saved is not None and now is not None else saved

        saved = loaded.position.next_sampler_epoch
        if (epoch := loaded.sampler_epoch if saved is None else saved) is not None and samplers.foreign:
            samplers.restore(restored(epoch, self.sampler_epoch(samplers)))
            samplers.stamp()
        if (told := restored(loaded.dataset_epoch, self.dataset_epoch(dataset))) is not None:
            tell_epoch(dataset, told)
        self._told = told if told is not None or not samplers.hides_epoch else epoch
        self.completed = loaded.epoch - (not finished)
        resumed = None if finished or loaded.next_epoch is not None else loaded
        self.next = Upcoming(loaded.following, False, loaded, resumed, told is not None)
        self.accept(samplers)

    def accept(self, samplers: SamplerChain) -> None:
        """Takes the samplers' epoch as it is now for no word of the user's."""
        self._seen = samplers.read() or self._seen

    def upcoming(self, samplers: SamplerChain) -> Upcoming:
        """A call of a sampler's set_epoch names that epoch."""
        now, seen, loaded = samplers.read(), self._seen, self.next.loaded
        if now is None or now.same_as(seen):
            return self.next
        if now.keyed:
            self.name(samplers, now.epoch)
        elif loaded is not None and loaded.next_epoch is not None and now.epoch == seen.epoch:
            self.name(samplers, loaded.next_epoch)
        elif loaded is not None and now.epoch == loaded.sampler_epoch:
            self.name(samplers, loaded.epoch)
        else:
            # A look at the loader moves our count and not the sampler's. Going forward must never repeat draws.
            epoch = now.epoch if now.epoch < seen.epoch else max(now.epoch, self.completed + 1)
            self.name(samplers, epoch, resume=loaded is not None and loaded.sampler_epoch is None)
        return self.next

    @contextmanager
    def opening(self, samplers: SamplerChain) -> Iterator[Upcoming]:
        """Moves on only if the block succeeds."""
        upcoming = self.upcoming(samplers)
        try:
            yield upcoming
            self.completed = min(self.completed, upcoming.epoch - 1)
            self.next = Upcoming(upcoming.epoch + 1)
        finally:
            self.accept(samplers)
