"""What is known of torch's and Accelerate's samplers. A subclass counts for as long as it keeps their `__iter__`."""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from loaderpool._compat import Known

_RANDOM = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def rank_in(sampler: Any) -> int | None:
    """Here any subclass counts."""
    if isinstance(sampler, DistributedSampler):
        return int(getattr(sampler, "rank", 0))
    return int(sampler.process_index) if Known.BATCH_SHARD.includes(sampler) else None


def only_draws(sampler: Any) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in (*_RANDOM, BatchSampler))


def draws_from_global(sampler: Any) -> bool:
    return isinstance(sampler, _RANDOM) and getattr(sampler, "generator", None) is None
