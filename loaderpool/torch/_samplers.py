"""What is known of torch's and Accelerate's samplers. A subclass counts for as long as it keeps their `__iter__`."""

from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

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


def shuffle_of(sampler: Any, dataset: Any) -> bool | None:
    """The `shuffle` argument that gives such a sampler, if any does."""
    if type(sampler) not in (RandomSampler, SequentialSampler) or sampler.data_source is not dataset:
        return None
    if type(sampler) is RandomSampler and (sampler.replacement or sampler.num_samples != len(dataset)):
        return None
    return type(sampler) is RandomSampler


def unshuffled(sampler: Any, dataset: Any) -> Any:
    """For a dataset that orders itself. Frameworks say `shuffle=True` by giving one of these two samplers."""
    if type(sampler) is DistributedSampler:
        sampler.shuffle = False
    return None if shuffle_of(sampler, dataset) else sampler


def shuffles(sampler: Any) -> bool:
    is_whole = isinstance(sampler, RandomSampler) and not sampler.replacement
    return is_whole or (type(sampler) is DistributedSampler and sampler.shuffle)
