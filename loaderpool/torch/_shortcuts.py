"""torch's own datasets and samplers, where we know a faster way to the same result."""

import functools
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, RandomSampler, SequentialSampler, Subset, TensorDataset

from loaderpool._compat import Shortcut, Substitute, TableOf
from loaderpool._native.indices import IndexReader
from loaderpool._native.leaves import is_leaf
from loaderpool._native.tables import Columns, Concatenation, Selection
from loaderpool._random import generators

from ._selected_rows import is_in_graph
from ._unpatched import Locator, Originals, is_defined_as, is_unpatched, resolve

_BLOCK = 1 << 16
_INDEXING = Originals.listed({"torch:Tensor": "__getitem__"})
_SHUFFLING = Originals.listed({
    "torch": "randperm empty",
    "torch:Tensor": "tolist numpy random_ item __getitem__",
    "torch.utils.data.sampler": "torch=torch",
})  # fmt: skip
# The shortcut runs these too, but more often than the ordinary way does.
_FORMATTING = Originals.listed({
    "datasets.arrow_dataset": "query_table=datasets.formatting.formatting:query_table "
    "format_table=datasets.formatting.formatting:format_table get_formatter=datasets.formatting:get_formatter",
    "datasets.features.features:Features": "decode_batch",
    "datasets.formatting.formatting": "_query_table _query_table_with_indices_mapping",
    "datasets.formatting.formatting:NumpyArrowExtractor": "extract_batch _arrow_array_to_numpy",
    "datasets.formatting.formatting:PythonFeaturesDecoder": "decode_batch",
    "datasets.formatting.torch_formatter:TorchFormatter": "__call__ format_batch recursive_tensorize "
    "_recursive_tensorize _tensorize _consolidate",
    "torch:Tensor": "__getitem__",
})  # fmt: skip


def table_of(dataset: Any, inner: Callable[[Any], TableOf | None]) -> TableOf | None:
    kind = type(dataset)
    if kind not in (torch.Tensor, TensorDataset, Subset, ConcatDataset) or is_in_graph(dataset):
        return None
    names = ["__getitem__", "__getitems__", *["__len__"] * (kind is ConcatDataset)]
    if not (is_unpatched(dataset, *names) and _INDEXING.are_intact()):
        return None
    # A Watch would add a fifth to the time of a small batch.
    methods = attrgetter(*(name for name in names if hasattr(kind, name)))
    were = methods(kind)
    if kind is torch.Tensor:
        return TableOf(Columns(lambda: (dataset,) if methods(kind) == were else ()), None, "a tensor")
    if kind is TensorDataset:
        return TableOf(Columns(lambda: dataset.tensors if methods(kind) == were else ()), (), "a TensorDataset")
    if kind is Subset:
        if (found := inner(whole := dataset.dataset)) is None:
            return None
        chosen = Selection(
            lambda: dataset.indices if dataset.dataset is whole and methods(kind) == were else None, found.table
        )
        return TableOf(chosen, found.keys, f"a Subset of {found.name}")
    parts, ends, tables = list(dataset.datasets), list(dataset.cumulative_sizes), list[TableOf]()
    for part in parts:
        if (found := inner(part)) is None or (tables and found.keys != tables[0].keys):
            return None
        tables.append(found)

    def is_unchanged() -> bool:
        return bool(methods(kind) == were and dataset.cumulative_sizes == ends and dataset.datasets == parts)

    return TableOf(
        Concatenation(is_unchanged, [each.table for each in tables], ends), tables[0].keys, "a ConcatDataset"
    )


class WholeColumns(Shortcut):
    """A Hugging Face table stacks each column of a batch, only to split it into samples for us to stack again."""

    name = "whole columns are taken from a Hugging Face table"

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._methods = Originals.of(dataset, "__getitem__", "__getitems__", "_getitem")

    @staticmethod
    def suits(dataset: Any) -> bool:
        kind = type(dataset)
        is_table = (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset")
        return is_table and dataset.format["type"] == "torch" and _has_its_own_formatter()

    def make(self, indices: Any, reserve: Any) -> Any:
        if not self._is_numeric or self._dataset.format["type"] != "torch":
            return None
        if not (self._methods.are_intact() and _FORMATTING.are_intact()):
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


def _has_its_own_formatter() -> bool:
    registered = resolve("datasets.formatting:_FORMAT_TYPES")["torch"]
    return is_defined_as(registered, "datasets.formatting.torch_formatter", "TorchFormatter")


def substitute(dataset: Any, indices: Any, defer: bool) -> Substitute | None:
    locator, indices = Locator(), indices if type(dataset) in (Subset, ConcatDataset) else indices[:1]
    if any(type(locator.locate(dataset, i)[0]).__module__.startswith("torchvision.datasets.") for i in indices):
        from ._images.datasets import FusedImages

        return FusedImages(dataset, defer)
    return None


def index_blocks(sampler: Any) -> Iterator[Any] | None:
    """The sampler's indices as arrays, with its draws at the same moments."""
    if type(sampler) not in (SequentialSampler, RandomSampler) or not is_unpatched(sampler, "__iter__"):
        return None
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
    return None if (blocks := index_blocks(sampler.sampler)) is None else _lists(sampler, IndexReader(blocks, True))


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
