"""Faster ways to the same batches, for datasets of exact types that we know."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from loaderpool._compat import Shortcut, Stacking, TableOf, framework
from loaderpool._native.tables import Columns, gather

from .arrays import Arrays
from .collator import Reserve

_ARRAYS_GETITEM = Arrays.__getitem__
_MOST_PARTS = 256  # datasets in one nesting. Each costs time at every epoch's start, and a little for every batch


class _GatherRows(Shortcut):
    def __init__(self, found: TableOf, stacking: Stacking) -> None:
        self.name = f"whole batches are gathered from {found.name}"
        self._found, self._stacking = found, stacking

    def make(self, indices: Any, reserve: Reserve) -> Any:
        table, keys, _ = self._found
        leaves = gather(table, indices, self._stacking.to_tensors, self._stacking.keeps_layout, reserve)
        if leaves is None or keys == ():
            return leaves
        return leaves[0] if keys is None else dict(zip(keys, leaves))


def _table_of(dataset: Any, allowance: Iterator[int]) -> TableOf | None:
    if next(allowance, None) is None:
        return None
    if type(dataset) in (np.ndarray, np.memmap):
        return TableOf(Columns(lambda: (dataset,)), None, "an array")
    if type(dataset) is Arrays and Arrays.__getitem__ is _ARRAYS_GETITEM and not hasattr(dataset, "__getitems__"):
        return TableOf(Columns(lambda: dataset._columns), dataset._names or (), "Arrays")
    return framework().table_of(dataset, partial(_table_of, allowance=allowance))


def choose_shortcut(dataset: Any, stacking: Stacking | None) -> Shortcut | None:
    """`stacking` is None unless the batches are collated by a default function."""
    if stacking is None:
        return None
    found = _table_of(dataset, iter(range(_MOST_PARTS)))
    return framework().shortcut(dataset) if found is None else _GatherRows(found, stacking)
