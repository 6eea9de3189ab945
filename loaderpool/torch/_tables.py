"""torch's own datasets as tables, whose batches are gathered without a step of Python's for each sample."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from loaderpool._compat import Originals, TableOf, is_unpatched
from loaderpool._native.indices import NUMPY_INTS, TENSORS
from loaderpool._native.tables import Columns, Concatenation, Selection

from ._locator import PLAIN_SEQUENCES

_INDEXING = Originals.listed({"torch:Tensor": "__getitem__"})
_KINDS: dict[Any, int] = {int: 0, np.int64: NUMPY_INTS, torch.Tensor: TENSORS}


def table_of(dataset: Any, index: Any, inner: Callable[[Any, Any], TableOf]) -> TableOf | None:
    kind = type(dataset)
    if kind not in (torch.Tensor, TensorDataset, Subset, ConcatDataset):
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
        return TableOf(Columns(lambda: dataset.tensors if methods(kind) == were else ()), ..., "a TensorDataset")
    if kind is Subset:
        return _subset(dataset, index, inner, lambda: methods(kind) == were)
    parts, ends = list(dataset.datasets), list(dataset.cumulative_sizes)
    zero = index - index  # of the same type
    tables = [inner(part, zero + (end - start) // 2) for part, start, end in zip(parts, [0, *ends], ends)]
    if any(each.form != tables[0].form for each in tables):
        return None

    def is_unchanged() -> bool:
        return bool(methods(kind) == were and dataset.cumulative_sizes == ends and dataset.datasets == parts)

    whole = Concatenation(is_unchanged, [each.table for each in tables], ends)
    return TableOf(whole, tables[0].form, "a ConcatDataset")


def _subset(
    dataset: Any, index: Any, inner: Callable[[Any, Any], TableOf], intact: Callable[[], bool]
) -> TableOf | None:
    if type(dataset.indices) not in PLAIN_SEQUENCES or type(place := dataset.indices[index]) not in _KINDS:
        return None
    if type(place) is torch.Tensor and (place.dtype is not torch.int64 or place.ndim):
        return None
    found = inner(whole := dataset.dataset, place)
    chosen = Selection(
        lambda: dataset.indices if dataset.dataset is whole and intact() else None, found.table, _KINDS[type(place)]
    )
    return TableOf(chosen, found.form, f"a Subset of {found.name}")
