"""Samplers inside samplers, and the epoch that they are set to."""

from typing import Any, NamedTuple

from loaderpool._order import KeyedOrder


class Reading(NamedTuple):
    epoch: int
    own: bool  # the sampler is our keyed order
    stamp: int  # differs after a set_epoch that repeats the number, where we can tell


class _Restored(int):
    """An epoch that a loaded state put on a sampler. Any set_epoch replaces it with a plain int."""


def sampler_chain(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    chain = [] if sampler is None else [sampler]
    for outer in chain:
        for name in "batch_sampler", "sampler":
            inner = getattr(outer, name, None)
            if hasattr(inner, "__iter__") and len(chain) < 16 and not any(inner is known for known in chain):
                chain.append(inner)
    return chain


def read_epoch(chain: list[Any]) -> Reading | None:
    for sampler in chain:
        if isinstance(sampler, KeyedOrder):
            return Reading(sampler.epoch, True, sampler._requests)
        epoch: Any = getattr(sampler, "epoch", None)
        if hasattr(epoch, "__index__"):
            return Reading(int(epoch), False, type(epoch) is _Restored)
    return None


def tell_epoch(targets: list[Any], epoch: int) -> None:
    for target in targets:
        if callable(getattr(target, "set_epoch", None)):
            target.set_epoch(epoch)


def restore_epoch(chain: list[Any], epoch: int) -> None:
    """Sets other people's samplers to `epoch`, in such a way that `read_epoch` sees any later set_epoch."""
    foreign = [sampler for sampler in chain if not isinstance(sampler, KeyedOrder)]
    tell_epoch(foreign, epoch)
    for sampler in foreign:
        if "epoch" in getattr(sampler, "__dict__", ()):
            sampler.epoch = _Restored(epoch)


def enter_epoch(chain: list[Any], epoch: int) -> None:
    """Only our own order follows by itself. Ranks that peek at a loader mustn't move a DistributedSampler."""
    for sampler in chain:
        if isinstance(sampler, KeyedOrder):
            sampler.epoch = sampler._lap = epoch
        elif type(getattr(sampler, "epoch", None)) is _Restored:
            sampler.epoch = int(sampler.epoch)
