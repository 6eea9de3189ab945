"""Samplers inside samplers, and the epoch that they are set to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from loaderpool._common import stateful
from loaderpool._native.keys import distinct

from .shuffle import KeyedSampler


class SamplerEpoch(NamedTuple):
    epoch: int
    keyed: bool  # the sampler is our own
    stamp: object  # is another object after a set_epoch that repeats the number, where we can tell

    def same_as(self, other: "SamplerEpoch") -> bool:
        return self.epoch == other.epoch and (self.stamp == other.stamp if self.keyed else self.stamp is other.stamp)


def tell_epoch(target: Any, epoch: int) -> bool:
    listens = callable(getattr(target, "set_epoch", None))
    if listens:
        target.set_epoch(epoch)
    return listens


class SamplerChain(list[Any]):
    """A sampler and those that it wraps, outermost first."""

    def __init__(self, sampler: Any) -> None:
        super().__init__([] if sampler is None else [sampler])
        for outer in self:
            for name in "batch_sampler", "sampler":
                inner = getattr(outer, name, None)
                if hasattr(inner, "__iter__") and len(self) < 16 and not any(inner is known for known in self):
                    self.append(inner)
        self.keyed = [each for each in self if isinstance(each, KeyedSampler)]
        self.foreign = [each for each in self if not isinstance(each, KeyedSampler)]
        self._may_be_told = any(hasattr(sampler, "set_epoch") for sampler in self)

    @property
    def stateful(self) -> list[Any]:
        return list(filter(stateful.has_state, self))

    @property
    def splits_ranks(self) -> bool:
        """Whether a sampler deals one order out to the ranks, which must then all draw the same."""
        names = "rank", "num_replicas", "process_index", "world_size"
        return any(hasattr(sampler, name) for sampler in self for name in names)

    def read(self) -> SamplerEpoch | None:
        for sampler in self:
            if isinstance(sampler, KeyedSampler):
                return SamplerEpoch(sampler.epoch, True, sampler._requests)
            if (epoch := stateful.epoch_of(sampler)) is not None:
                return SamplerEpoch(epoch, False, getattr(sampler, "__dict__", {}).get("epoch", 0))
        return None

    @property
    def epoch(self) -> int | None:
        """Also where a sampler keeps it under a name of its own."""
        if (reading := self.read()) is not None:
            return reading.epoch
        if not self._may_be_told:
            return None
        numbers = {value for (_, name), value in self.settings().items() if "epoch" in name}
        return numbers.pop() if len(numbers) == 1 else None

    @property
    def hides_epoch(self) -> bool:
        return self._may_be_told and self.epoch is None

    def settings(self) -> dict[tuple[int, str], int]:
        """The numbers that a set_epoch may change, under whatever names the samplers keep them."""
        found = {}
        for depth, sampler in enumerate(self):
            if not (hasattr(sampler, "epoch") or hasattr(type(sampler), "set_epoch")):
                continue
            setters: list[Any] = [vars(base).get("set_epoch") for base in type(sampler).__mro__]
            for name in (
                "epoch",
                *(name for each in setters if hasattr(each, "__code__") for name in each.__code__.co_names),
            ):
                if isinstance(value := getattr(sampler, name, None), int | np.integer):
                    found[depth, name] = int(value)
        return found

    def tell(self, epoch: int) -> None:
        for sampler in self:
            tell_epoch(sampler, epoch)

    def restore(self, epoch: int | None) -> None:
        """Sets other people's samplers to `epoch`, unless they say that they are there."""
        if epoch is not None and epoch != self.epoch:
            for sampler in self.foreign:
                tell_epoch(sampler, epoch)
                own = getattr(sampler, "__dict__", None)
                if own is not None and ("epoch" in own or isinstance(getattr(type(sampler), "epoch", None), int)):
                    sampler.epoch = epoch

    @contextmanager
    def keeping_epoch(self) -> Iterator[None]:
        epoch = self.epoch
        try:
            yield
        finally:
            self.restore(epoch)

    def stamp(self) -> None:
        """Lets `read` see the next set_epoch, whatever its number. The epoch stays a plain int, for users to save."""
        for sampler in self.foreign:
            if type(getattr(sampler, "__dict__", {}).get("epoch")) is int:
                sampler.epoch = distinct(sampler.epoch)

    def enter(self, epoch: int) -> None:
        """Only our own sampler follows by itself. Ranks that peek at a loader mustn't move a DistributedSampler."""
        for sampler in self.keyed:
            sampler.epoch = sampler._lap = epoch
