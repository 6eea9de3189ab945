"""Samplers inside samplers, and the epoch that they are set to."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from loaderpool._compat import Access, framework
from loaderpool._datasets import as_mix
from loaderpool._errors import ignoring
from loaderpool._marks import stateful
from loaderpool._random import generators

from .shuffle import Batches, KeyedSampler


class SamplerEpoch(NamedTuple):
    epoch: int
    requests: int = 0  # only our own sampler counts the calls of its set_epoch
    is_ours: bool = False


class SamplerChain(list[Any]):
    """A sampler and those that it wraps, outermost first. `mix` is the dataset, if that orders itself."""

    def __init__(self, sampler: Any, dataset: Any = None) -> None:
        super().__init__([] if sampler is None else [sampler])
        self.mix = as_mix(dataset)
        for outer in self:
            for name in "batch_sampler", "sampler":
                inner = getattr(outer, name, None)
                if hasattr(inner, "__iter__") and len(self) < 16 and not any(inner is known for known in self):
                    self.append(inner)
        self.keyed = [each for each in self if isinstance(each, KeyedSampler)]
        self.foreign = [each for each in self if not isinstance(each, KeyedSampler)]
        self._may_be_told = any(hasattr(sampler, "set_epoch") for sampler in self)

    @cached_property
    def owner(self) -> Any:
        """The outermost that has a state of its own, or None."""
        return next(filter(stateful.has_state, self), None)

    @cached_property
    def generators(self) -> dict[str, Access]:
        """Their own. They are counted from the innermost sampler, since frameworks add wrappers."""
        return {
            f"{depth}.{name}": generator
            for depth, sampler in enumerate(reversed(self))
            for name, value in getattr(sampler, "__dict__", {}).items()
            if (generator := generators.access(value))
        }

    @property
    def rank(self) -> int | None:
        """If one of them is known to deal an order out to the ranks, which must then all draw the same."""
        return next((rank for sampler in self if (rank := framework().rank_in(sampler)) is not None), None)

    @property
    def deals_mix(self) -> bool:
        """Then only a whole pass or a set_epoch moves the epoch on, or one rank's look at a batch would part them."""
        return self.mix is not None and self.rank is not None and self.epoch is not None and not self.keyed

    @property
    def only_draws(self) -> bool:
        """Whether they are known to give each rank whatever it draws for itself."""
        return all(type(sampler) is Batches or framework().only_draws(sampler) for sampler in self)

    def read(self) -> SamplerEpoch | None:
        for sampler in self:
            if isinstance(sampler, KeyedSampler):
                return SamplerEpoch(sampler.epoch, sampler._requests, True)
            if (epoch := stateful.epoch_of(sampler)) is not None:
                return SamplerEpoch(epoch)
        return None

    @property
    def epoch(self) -> int | None:
        return None if (reading := self.read()) is None else reading.epoch

    @property
    def hides_epoch(self) -> bool:
        """Whether one can be told an epoch, and none shows it."""
        return self._may_be_told and self.epoch is None

    def tell(self, epoch: int) -> None:
        for sampler in self:
            stateful.tell_epoch(sampler, epoch)

    def restore(self, epoch: int | None) -> None:
        """Sets other people's samplers to `epoch`, unless they say that they are there."""
        if epoch is not None and epoch != self.epoch:
            for sampler in self.foreign:
                stateful.tell_epoch(sampler, epoch)
                if stateful.epoch_of(sampler) not in (None, epoch):
                    with ignoring(AttributeError):  # a property
                        sampler.epoch = epoch

    @contextmanager
    def keeping_epoch(self) -> Iterator[None]:
        epoch = self.epoch
        try:
            yield
        finally:
            self.restore(epoch)

    def enter(self, epoch: int) -> None:
        """Only our own sampler follows by itself. Ranks that peek at a loader mustn't move a DistributedSampler."""
        for sampler in self.keyed:
            sampler.epoch = sampler._lap = epoch
