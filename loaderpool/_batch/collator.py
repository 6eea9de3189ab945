"""Chooses how one worker's batches are put together: stacked as they come, or gathered for a collate_fn."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from loaderpool._compat import framework
from loaderpool._native.memory import Region
from loaderpool._native.stack import Stacker
from loaderpool._objects import tree

from .collate import NUMPY, Rules, default_collate
from .reuse import CarefulGatherer, Finish, Reuse, Unsharer

Reserve = Callable[[int], Region | None] | None


class Builder(Protocol):
    def add(self, sample: Any, /) -> None: ...
    def result(self) -> Any: ...


class Gatherer:
    """Hands the samples, each through `keep` if that is given, to `finish`."""

    def __init__(self, finish: Finish, batched: bool, keep: Callable[[Any], Any] | None = None) -> None:
        samples: list[Any] = []
        self._samples = samples
        self._finish = finish
        self._batched = batched
        self.add: Callable[[Any], None] = samples.append if keep is None else lambda one: samples.append(keep(one))

    def result(self) -> Any:
        return self._finish(self._samples, self._batched)


class Collator:
    """Makes one worker's batches. `reserve` gives shared memory to stack into, and is None in the loop's process."""

    def __init__(
        self, collate_fn: Callable[[Any], Any], batched: bool, same_everywhere: bool, reserve: Reserve
    ) -> None:
        self._collate_fn = framework().quicker(collate_fn)
        self.batched = batched
        self._reserve = reserve
        self._reuse = Reuse()
        self._unsharer = Unsharer(may_stop=not same_everywhere)
        self._rules = None
        theirs = framework().stacking(collate_fn, same_everywhere, in_worker=reserve is not None)
        self.stacking = (NUMPY if collate_fn is default_collate else theirs) if batched else None
        if self.stacking is not None:
            self._rules, self._customised = Rules(self.stacking), self.stacking.customised

    def with_memory(self, reserve: Reserve) -> "Collator":
        twin = copy.copy(self)
        twin._reserve = reserve
        return twin

    def is_customised(self, sample: Any) -> bool:
        """Whether the program has given the default collate function a rule of its own for any part of `sample`."""
        return self.stacking is not None and tree.holds(sample, self.stacking.customised())

    def start(self, capacity: int, indices: Sequence[Any] | None) -> Builder:
        """A builder for a batch of at most `capacity` samples. Without `indices`, that is only a guess."""
        if self._rules is None:
            if self.batched and capacity > 1 and (self._reuse.found or self._reuse.checks_left):
                return CarefulGatherer(self.finish, self._reuse)
            return Gatherer(self.finish, self.batched)
        self._rules.customised, self._rules.indices = self._customised(), indices
        return Stacker(self._rules, capacity, indices is not None, self._reserve)

    def collate(self, samples: Any, indices: Sequence[Any]) -> Any:
        """For what `__getitems__` returns, which needn't be a list."""
        if self._rules and type(samples) is list and len(samples) == len(indices):
            builder = self.start(len(samples), indices)
            for sample in samples:
                builder.add(sample)
            return builder.result()
        return self.finish([samples], False)

    def finish(self, samples: list[Any], batched: bool) -> Any:
        """Calls collate_fn with the samples, or unless `batched` with the only one."""
        if self._reserve is not None:  # a worker's batch is copied when it is sent
            return self._collate_fn(samples if batched else samples[0])
        # `samples` is emptied, so that our own references to them don't count.
        samples[:] = [self._collate_fn(samples.copy() if batched else samples[0])]
        return (self._unsharer.settled or self._unsharer.watch)(samples)
