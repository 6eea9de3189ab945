"""Noticing a model that trains on the same order in every epoch, because nobody calls `set_epoch`.

Validation loaders do that on purpose, so it counts only if an optimizer steps along with the batches.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DistributedSampler

from loaderpool._errors import WarnOnce
from loaderpool._order import Source

_MESSAGE = (
    "This DistributedSampler gives the same order as in the last epoch, while a model is being trained on it. Call "
    "sampler.set_epoch(epoch) or loader.set_epoch(epoch) before each epoch."
)
_MOST_STEPS = 4  # for each batch. With more, the loader is only looked at now and then

_repeating: "weakref.WeakSet[OrderWatch]" = weakref.WeakSet()


class OrderWatch:
    def __init__(self) -> None:
        self._order: Any = None
        self._finished: Any = None  # the order of the last pass that ran to its end
        self._counters: Any = None
        self._length = self._steps = 0
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderWatch, ()

    def begin(self, source: Source, counters: Any, warn_once: WarnOnce) -> None:
        """At a pass's first `next()`, since some frameworks set the epoch only after `iter()`."""
        if self._counters is not None and self._counters.totals.batches >= self._length:
            self._finished = self._order
        _repeating.discard(self)
        self._optimizers.clear()
        self._counters, self._warn_once = None, warn_once
        for sampler in source.samplers:
            if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ and sampler.shuffle:
                self._order, self._counters, self._steps = (sampler.epoch, sampler.seed, len(sampler)), counters, 0
                self._length = source.batch_count() if source.inputs.sampler is sampler else 0
                if self._length and self._order == self._finished:
                    _watch_optimizers()
                    _repeating.add(self)

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1
        batches = self._counters.totals.batches
        is_kept = self._optimizers.setdefault(optimizer, batches) < batches  # and not made for a single batch
        if self._counters.lasted is not None or self._steps > _MOST_STEPS * batches:
            _repeating.discard(self)
        elif is_kept and batches > 1 and (batches < self._length or self._steps >= batches):
            _repeating.discard(self)
            self._warn_once(_MESSAGE)


def _after_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for watch in list(_repeating):
            watch.on_step(optimizer)


@functools.cache
def _watch_optimizers() -> None:
    """The hook stays, since it can't be taken off while it runs."""
    register_optimizer_step_post_hook(_after_step)
