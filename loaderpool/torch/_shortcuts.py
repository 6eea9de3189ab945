"""torch's own datasets and samplers, where we know a faster way to the same result."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, RandomSampler, SequentialSampler, Subset, TensorDataset

from loaderpool._common import Shortcut, Substitute, TableOf, generators
from loaderpool._native.leaves import is_leaf
from loaderpool._native.tables import Columns, Concatenation, Selection

from ._unpatched import Locator, is_unpatched

_BLOCK = 1 << 16


def table_of(dataset: Any, inner: Callable[[Any], TableOf | None]) -> TableOf | None:
    kind = type(dataset)
    if kind is torch.Tensor:
        return TableOf(Columns(lambda: (dataset,)), None, "a tensor")
    if kind not in (TensorDataset, Subset, ConcatDataset) or not is_unpatched(dataset, "__getitem__", "__getitems__"):
        return None
    if kind is TensorDataset:
        return TableOf(Columns(lambda: dataset.tensors), (), "a TensorDataset")
    if kind is Subset:
        if (found := inner(whole := dataset.dataset)) is None:
            return None
        chosen = Selection(lambda: dataset.indices if dataset.dataset is whole else None, found.table)
        return TableOf(chosen, found.keys, f"a Subset of {found.name}")
    parts, ends, tables = list(dataset.datasets), list(dataset.cumulative_sizes), list[TableOf]()
    for part in parts:
        if (found := inner(part)) is None or (tables and found.keys != tables[0].keys):
            return None
        tables.append(found)

    def is_unchanged() -> bool:
        return bool(dataset.cumulative_sizes == ends and dataset.datasets == parts)

    return TableOf(
        Concatenation(is_unchanged, [each.table for each in tables], ends), tables[0].keys, "a ConcatDataset"
    )


class WholeColumns(Shortcut):
    """A Hugging Face table stacks each column of a batch, only to split it into samples for us to stack again."""

    name = "whole columns are taken from a Hugging Face table"

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @staticmethod
    def suits(dataset: Any) -> bool:
        kind = type(dataset)
        return (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset") and (
            is_unpatched(dataset, "__getitem__", "__getitems__") and dataset.format["type"] == "torch"
        )

    def make(self, indices: Any, reserve: Any) -> Any:
        if not self._is_numeric or self._dataset.format["type"] != "torch":
            return None
        columns = self._dataset[list(indices)]
        if all(
            type(column) is torch.Tensor and is_leaf(column) and column.is_contiguous() for column in columns.values()
        ):
            return columns
        self._is_numeric = False  # so that no batch is fetched twice again
        return None

    @functools.cached_property
    def _is_numeric(self) -> bool:
        """Decoding an image or a sound is no part of this."""
        return not any(getattr(feature, "decode", False) for feature in self._dataset.features.values())


def substitute(dataset: Any, indices: Any, defer: bool) -> Substitute | None:
    locator = Locator()
    if any(type(locator.locate(dataset, i)[0]).__module__.startswith("torchvision.datasets.") for i in indices):
        from ._images.datasets import FusedImages

        return FusedImages(dataset, locator, defer)
    return None


def index_blocks(sampler: Any) -> Iterator[Any] | None:
    """The sampler's indices as arrays, with its draws at the same moments."""
    if type(sampler) not in (SequentialSampler, RandomSampler) or not is_unpatched(sampler, "__iter__"):
        return None
    if type(sampler) is SequentialSampler:
        size = len(sampler.data_source)
        return (np.arange(start, min(start + _BLOCK, size)) for start in range(0, size, _BLOCK))
    return _permutations(sampler) if not sampler.replacement and _permutes_as_we_know() else None


def _permutations(sampler: RandomSampler) -> Iterator[Any]:
    size, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    whole, rest = divmod(sampler.num_samples, size)
    for _ in range(whole):
        yield torch.randperm(size, generator=generator).numpy(force=True)
    if rest or sampler.generator is not None:  # torch draws this one even to take nothing from it
        yield torch.randperm(size, generator=generator)[:rest].numpy(force=True)


@functools.cache
def _permutes_as_we_know() -> bool:
    def outcome(read: Callable[[RandomSampler], list[int]], own: bool) -> Any:
        with generators.preserved(), torch.device("cpu"):
            generator = (torch.Generator() if own else torch.default_generator).manual_seed(1)
            indices = read(RandomSampler(range(5), num_samples=10, generator=generator if own else None))
            return indices, generator.get_state().tolist()

    def ours(sampler: RandomSampler) -> list[int]:
        return [int(index) for block in _permutations(sampler) for index in block]

    return all(outcome(list, own) == outcome(ours, own) for own in (False, True))
