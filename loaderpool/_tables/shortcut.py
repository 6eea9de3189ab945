"""The shortcut that gathers a table's batches, and finding the table in a dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from loaderpool._batch import Reserve
from loaderpool._compat import Shortcut, Stacking, TableOf, framework
from loaderpool._datasets import is_hub_table
from loaderpool._native.indices import as_indices
from loaderpool._native.tables import Columns, gather

from . import refusals
from .ours import table_of
from .trace import Declined
from .tracing import traced

_MOST_PARTS = 256  # datasets in one nesting. Each costs time at every epoch's start, and a little for every batch


def _arranged(form: Any, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    if type(form) is list:
        return [_arranged(each, leaves) for each in form]
    return {key: next(leaves) if each is None else _arranged(each, leaves) for key, each in form}


class _GatherRows(Shortcut):
    """`kind` is that of the indices which the table was found for."""

    def __init__(self, found: TableOf, stacking: Stacking, kind: int) -> None:
        self.name = f"whole batches are gathered from {found.name}"
        self._found, self._stacking, self._kind = found, stacking, kind

    def batch(self, indices: Any, reserve: Reserve) -> Any:
        if (indices := as_indices(indices)) is None or indices.kind != self._kind:
            return None
        table, form, _ = self._found
        leaves = gather(table, indices, self._stacking.to_tensors, self._stacking.keeps_layout, reserve)
        return leaves if leaves is None or form is ... else _arranged(form, iter(leaves))


def _table_of(
    dataset: Any, index: Any, is_batched: bool, stacking: Stacking, size: int, allowance: Iterator[int]
) -> TableOf:
    kind = type(dataset)
    if next(allowance, None) is None:
        raise Declined(f"The dataset is made of more than {_MOST_PARTS} others. Join their arrays beforehand")
    if kind in (np.ndarray, np.memmap):
        return TableOf(Columns(lambda: (dataset,)), None, "an array")
    is_batched &= hasattr(dataset, "__getitems__")
    inner = partial(_table_of, is_batched=is_batched, stacking=stacking, size=size, allowance=allowance)
    if found := table_of(dataset, inner) or framework().table_of(dataset, index, inner):
        return found
    if is_batched and dataset.__getitems__ and not (is_hub_table(dataset) or framework().parts(dataset)):
        raise Declined(f"{kind.__name__} has a __getitems__, which is called as it is")
    return traced(dataset, index, stacking, is_batched, size)


def gathering(dataset: Any, indices: Any, stacking: Stacking) -> Shortcut | None:
    """For the epoch that starts with these indices. It raises `Declined` where the user can do something about it."""
    if (selected := framework().selected_rows(dataset)) is not None:
        return selected
    if not (indices := as_indices(indices)) or type(dataset) in (list, tuple, range):
        return None
    find = partial(_table_of, dataset, indices[0], True, stacking, len(indices), iter(range(_MOST_PARTS)))
    return _GatherRows(refusals.remembering(dataset, find), stacking, indices.kind)
