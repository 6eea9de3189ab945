"""torch's own samplers, read a block of indices at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler

from loaderpool._compat import Originals, is_unpatched
from loaderpool._native.indices import NUMPY_INTS, TENSORS, IndexReader, Indices
from loaderpool._native.rows import array_over
from loaderpool._random import generators

_BLOCK = 1 << 16
_SAMPLERS = SequentialSampler, RandomSampler, SubsetRandomSampler
_SHUFFLING = Originals.listed({
    "torch": "randperm empty",
    "torch:Tensor": "tolist numpy random_ item __getitem__",
    "torch.utils.data.sampler": "torch=torch",
})  # fmt: skip


def index_blocks(sampler: Any, batch_size: int) -> Iterator[Any] | None:
    """The sampler's indices as arrays, with its draws at the same moments."""
    if type(sampler) not in _SAMPLERS or not is_unpatched(sampler, "__iter__"):
        return None
    if type(sampler) is SubsetRandomSampler:
        suits = _words_of(sampler.indices) is not None and _SHUFFLING.are_intact() and _permutes_as_we_know()
        return _subset_blocks(sampler, batch_size) if suits else None
    if type(sampler) is SequentialSampler:
        size = len(sampler.data_source)
        return (np.arange(start, min(start + _BLOCK, size)) for start in range(0, size, _BLOCK))
    if sampler.replacement or not (is_unpatched(sampler, "num_samples") and _SHUFFLING.are_intact()):
        return None
    return _permutations(sampler) if _permutes_as_we_know() else None


def index_lists(sampler: Any) -> Iterator[list[int]] | None:
    """What iterating a BatchSampler gives, without a step of Python's for each index."""
    if type(sampler) is not BatchSampler or not is_unpatched(sampler, "__iter__"):
        return None
    blocks = index_blocks(sampler.sampler, sampler.batch_size)
    return None if blocks is None else _lists(sampler, IndexReader(blocks, True))


def _lists(sampler: BatchSampler, reader: IndexReader) -> Iterator[list[int]]:
    size, drops_last = sampler.batch_size, sampler.drop_last
    while len(batch := reader.take(size if drops_last else sampler.batch_size)) >= (size if drops_last else 1):
        yield batch.tolist()  # type: ignore[union-attr]


def _permutations(sampler: RandomSampler) -> Iterator[Any]:
    size, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    whole, rest = divmod(sampler.num_samples, size)
    for _ in range(whole):
        yield torch.randperm(size, generator=generator).numpy(force=True)
    if rest or sampler.generator is not None:  # torch draws this one even to take nothing from it
        yield torch.randperm(size, generator=generator)[:rest].numpy(force=True)


def _words_of(indices: Any) -> Any:
    array = array_over(indices) if type(indices) is torch.Tensor else indices
    return array if type(array) is np.ndarray and array.dtype == np.int64 and array.ndim == 1 else None


def _subset_blocks(sampler: SubsetRandomSampler, size: int) -> Iterator[Indices]:
    """A batch at a time, since the sampler looks each index up only when it is due."""
    order = torch.randperm(len(sampler.indices), generator=sampler.generator).numpy(force=True)
    for start in range(0, len(order), size):
        indices: Any = sampler.indices
        if (words := _words_of(indices)) is None:  # the program has replaced them
            words = np.asarray(indices).astype(np.int64, casting="safe")
        kind = TENSORS if type(indices) is torch.Tensor else NUMPY_INTS if type(indices) is np.ndarray else 0
        yield Indices(words[order[start : start + size]].tobytes(), kind)


@functools.cache
def _permutes_as_we_know() -> bool:
    def outcome(read: Callable[[RandomSampler], list[int]], own: bool) -> Any:
        with generators.preserved(), torch.device("cpu"):
            generator = (torch.Generator() if own else torch.default_generator).manual_seed(1)
            indices = read(RandomSampler(range(5), num_samples=10, generator=generator if own else None))
            return indices, generator.get_state().tolist()

    def ours(sampler: RandomSampler) -> list[int]:
        return [int(index) for block in _permutations(sampler) for index in block]

    with torch.device("cpu"):
        theirs, twin = (SubsetRandomSampler(np.arange(9) * 2, torch.Generator().manual_seed(1)) for _ in range(2))  # type: ignore[arg-type]
        agree = list(theirs) == [index for block in _subset_blocks(twin, 4) for index in block]
    return agree and all(outcome(list, own) == outcome(ours, own) for own in (False, True))
