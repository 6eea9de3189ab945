"""All that a loader keeps beside its options. It has one attribute for that, so a subclass's names clash with none."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from loaderpool._options import Options
from loaderpool._order import (
    Checkpoint,
    Inputs,
    KeyedRandomness,
    KeyedSampler,
    Randomness,
    SamplerChain,
    Source,
    Tracker,
    from_dict,
    length,
    make_source,
)
from loaderpool._pipeline import BetweenIterators, Plan, Stage
from loaderpool._pools import Cluster, InlinePool, Pool, ProcessPool, check_cluster

# Each lets a training framework save and resume our loaders, if the program has imported it.
joiners: list[Callable[[], None]] = []


def join_frameworks() -> None:
    """As a loader is built, and again where a framework that was imported later first touches one."""
    for join in joiners:
        join()


class LoaderPosition(NamedTuple):
    epoch: int
    batches: int


@dataclass(eq=False, repr=False)
class Engine(ABC):
    """Its methods are given the loader, since a reference to that would keep a dropped one's workers alive.

    Users and frameworks assign to a loader at any time, so its options are read and checked again for each plan.
    """

    indexed: bool
    shard: tuple[int, int] | None = None
    cluster: Cluster | None = None
    own_sampler: KeyedSampler | None = None
    drawn_seed: int | None = None  # that it picked itself
    kept: BetweenIterators = field(default_factory=BetweenIterators)

    def __copy__(self) -> "Engine":
        """It goes on with the next epoch. Fields that aren't arguments start anew."""
        return replace(self, kept=copy.copy(self.kept))

    @property
    def tracker(self) -> Tracker:
        return self.kept.tracker

    @abstractmethod
    def plan(self, loader: Any) -> Plan: ...

    def left_to_torch(self, loader: Any) -> str:
        """What only torch's own iterator can serve, if anything."""
        return ""

    def close(self) -> None:
        self.kept.close()

    def options(self, loader: Any) -> Options:
        return Options.of({name: self._read(loader, name) for name in Options.names()})

    def _read(self, loader: Any, option: str) -> Any:
        return getattr(loader, option)

    def _make_plan(
        self,
        loader: Any,
        make_stages: Callable[[], list[Stage]],
        grouper: Any,
        needs_framework: bool = False,
        without_seed: Randomness | None = None,
        shuffle: str = "sampler",
        **inputs: Any,
    ) -> Plan:
        """`grouper` is the batch sampler, if it does nothing but group its sampler's indices."""
        options, sampler = self.options(loader), loader._index_sampler
        randomness = without_seed or KeyedRandomness(options.seed or 0)
        if self.own_sampler is not None and randomness.seed is not None:
            self.own_sampler.seed = randomness.seed
        batched = loader.batch_sampler is not None or options.batch_size is not None
        if not self.indexed:
            sampler, grouper, shuffle = None, None, "sequential"
        if grouper is not None:
            sampler = grouper.sampler
            if (grouper.batch_size, grouper.drop_last) != (options.batch_size, options.drop_last):
                options = replace(options, batch_size=grouper.batch_size, drop_last=grouper.drop_last)
        if isinstance(sampler, KeyedSampler):
            shuffle = "shuffled" if sampler.shuffle else "sequential"
        source = make_source(Inputs(loader.dataset, options, batched, sampler, grouper, shuffle, self.shard, **inputs))
        make_pool = self._pool_maker(options)
        return Plan(source, randomness, make_pool, make_stages if options.pin_memory else list, needs_framework)

    def _pool_maker(self, options: Options) -> Callable[[], Pool]:
        if cluster := check_cluster(self.cluster, options.num_workers):
            return cluster._make_pool
        return partial(ProcessPool, self.kept.slabs) if options.num_workers else InlinePool

    def check(self, loader: Any) -> None:
        """Raises if a rank would get an empty batch in every epoch, or if epochs are to overlap and can't."""
        source = self.plan(loader).source
        if length(source.inputs.sampler) is not None:
            source.batch_count()

    def position(self, loader: Any) -> LoaderPosition:
        upcoming = self.tracker.upcoming(self.samplers(loader))
        if upcoming.named and upcoming.tell_workers and not upcoming.resumed:  # by set_epoch, as after a break
            return LoaderPosition(upcoming.epoch, 0)
        checkpoint = self.tracker.policy.shown or self.checkpoint(loader, fresh=False)
        if not checkpoint.is_mid_epoch:
            return LoaderPosition(checkpoint.following, 0)
        left = (source := self.plan(loader).source).batches_left(checkpoint)
        if left == 0:
            return LoaderPosition(checkpoint.epoch + 1, 0)
        done = checkpoint.position.batches if left is None else max(source.batch_count() - left, 0)
        return LoaderPosition(checkpoint.epoch, done)

    def samplers(self, loader: Any) -> SamplerChain:
        return SamplerChain(loader._index_sampler if self.indexed else None, loader.dataset)

    def state(self, loader: Any) -> dict[str, Any]:
        return self.tracker.state(self.samplers(loader), loader.dataset, partial(self._describe, loader))

    def checkpoint(self, loader: Any, fresh: bool) -> Checkpoint:
        """The state before it is text, which is cheap enough for a framework to take for every batch."""
        return self.tracker.checkpoint(self.samplers(loader), loader.dataset, partial(self._describe, loader), fresh)

    def _describe(self, loader: Any) -> tuple[Source, Randomness]:
        plan = self.plan(loader)
        return plan.source, plan.randomness

    def load(self, loader: Any, state: Any) -> None:
        """A loader that picked its own seed takes the state's."""
        saved, plan = from_dict(state), self.plan(loader)
        any_seed = self.drawn_seed is not None and loader.seed == self.drawn_seed
        self.tracker.load(saved, plan.source, plan.randomness.after(saved) if any_seed else plan.randomness)
        if any_seed and saved.identity.seed is not None:
            loader.seed = self.drawn_seed = saved.identity.seed
            if self.own_sampler is not None:
                self.own_sampler.seed = loader.seed
