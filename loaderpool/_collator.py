"""Chooses how one worker's batches are put together: stacked as they come, or gathered for a collate_fn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from loaderpool import _bridge, _tree
from loaderpool._collate import Rules, collate_numpy, default_collate
from loaderpool._native.leaves import leaf_bytes
from loaderpool._native.memory import Region
from loaderpool._native.stack import Stacker

_PROBE_BYTES = 64 << 20


class Builder(Protocol):
    def add(self, sample: Any, /) -> None: ...
    def result(self) -> Any: ...


class _Gatherer:
    def __init__(self, finish: Callable[[Any], Any], batched: bool) -> None:
        self._samples: list[Any] = []
        self._finish = finish
        self._batched = batched
        self.add = self._samples.append

    def result(self) -> Any:
        return self._finish(self._samples if self._batched else self._samples[0])


@dataclass
class _Reuse:
    """Whether the dataset overwrites a sample when it makes the next."""

    found: bool = False
    probes_left: int = 2


class _CarefulGatherer:
    """A collate_fn gets the samples themselves, unless making the second was seen to change the first."""

    def __init__(self, finish: Callable[[Any], Any], reuse: _Reuse) -> None:
        self._samples: list[Any] = []
        self._finish = finish
        self._reuse = reuse
        self._first_as_it_was: list[Any] = []

    def add(self, sample: Any) -> None:
        reuse = self._reuse
        if self._first_as_it_was:
            first = self._first_as_it_was.pop()
            if _contents(first) != _contents(self._samples[0]):
                reuse.found, self._samples[0] = True, first
        elif not reuse.found and not self._samples:
            reuse.probes_left -= 1
            if 0 < sum(buffer.nbytes for buffer in _tree.buffers(sample)) <= _PROBE_BYTES:
                self._first_as_it_was.append(_tree.snapshot(sample))
        self._samples.append(_tree.snapshot(sample) if reuse.found else sample)

    def result(self) -> Any:
        return self._finish(self._samples)


def _contents(sample: Any) -> list[bytes]:
    return [leaf_bytes(buffer) for buffer in _tree.buffers(sample)]


class Collator:
    """Makes one worker's batches. `reserve` gives shared memory to stack into, and is None without workers."""

    def __init__(
        self,
        collate_fn: Callable[[Any], Any],
        batched: bool,
        keyed: bool,
        reserve: Callable[[int], Region | None] | None,
    ) -> None:
        self._collate_fn = collate_fn
        self._batched = batched
        self._reserve = reserve
        self._reuse = _Reuse()
        self._torch = None
        self._rules = None
        if batched and collate_fn is default_collate:
            self._rules = Rules(collate_numpy)
        elif batched and (torch := _bridge.hooks()) and collate_fn is torch.default_collate:
            self._torch = torch
            # Outside a worker, torch.stack keeps a channels-last layout, and that decides which kernels run.
            spill_strided = reserve is None and not keyed
            general = torch.collate_contiguous if keyed else torch.default_collate
            self._rules = Rules(general, to_tensors=True, spill_strided=spill_strided)

    def start(self, capacity: int, indices: Sequence[Any] | None) -> Builder:
        """A builder for a batch of at most `capacity` samples. Without `indices`, that is only a guess."""
        if self._rules is None:
            if self._batched and capacity > 1 and (self._reuse.found or self._reuse.probes_left):
                return _CarefulGatherer(self._call, self._reuse)
            return _Gatherer(self._call, self._batched)
        if self._torch:
            self._rules.customised = self._torch.customised_types()
        self._rules.indices = indices
        return Stacker(self._rules, capacity, indices is not None, self._reserve)

    def collate(self, samples: Any, indices: Sequence[Any]) -> Any:
        """For what `__getitems__` returns, which needn't be a list."""
        if self._rules and type(samples) is list and len(samples) == len(indices):
            builder = self.start(len(samples), indices)
            for sample in samples:
                builder.add(sample)
            return builder.result()
        return self._call(samples)

    def _call(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        # A worker's batch is copied when it is sent.
        return _tree.snapshot(batch) if self._reserve is None else batch
