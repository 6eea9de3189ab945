"""A TensorDataset's rows by `index_select`, where the native gather can't serve."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from loaderpool._compat import Originals, Shortcut
from loaderpool._native.indices import as_indices

from ._locator import Locator

_SELECTING = Originals.listed({"torch:Tensor": "__getitem__ index_select", "torch": "stack"})


class _SelectedRows(Shortcut):
    name = "whole batches are selected from a TensorDataset"

    def __init__(self, table: TensorDataset) -> None:
        self._table = table
        self._methods = Originals.of(table, "__getitem__", "__getitems__")

    def _select(self, rows: torch.Tensor) -> Any:
        columns = self._table.tensors
        if not (self._methods.are_intact() and _SELECTING.are_intact()):
            return None
        if all(type(column) is torch.Tensor and column.is_cpu and column.is_contiguous() for column in columns):
            return [column.index_select(0, rows) for column in columns]
        return None

    def comparable(self, batch: Any) -> Any:
        return [(column.detach(), column.requires_grad) for column in batch]


def _as_tensor(numbers: Any) -> torch.Tensor | None:
    indices = as_indices(numbers)
    return torch.frombuffer(bytearray(indices.data), dtype=torch.int64) if indices else None


class RowsByKey(_SelectedRows):
    """Without batching, for keys that are each a batch's indices."""

    def batch(self, indices: Any, reserve: Any) -> Any:
        if type(indices) is np.ndarray and indices.dtype == np.int64:
            indices = torch.from_numpy(indices.copy())  # torch warns of one that is read-only
        rows = indices if type(indices) is torch.Tensor else _as_tensor(indices)
        return self._select(rows) if rows is not None and rows.dtype is torch.int64 and rows.ndim == 1 else None


class RowsInGraph(_SelectedRows):
    """For columns that require grad. Their gradients are the same too, and far quicker to compute."""

    def __init__(self, dataset: Any, table: TensorDataset) -> None:
        super().__init__(table)
        self._dataset = dataset

    @classmethod
    def of(cls, dataset: Any) -> "RowsInGraph | None":
        table = Locator().locate(dataset, 0)[0]
        return cls(dataset, table) if is_in_graph(table) else None

    def batch(self, indices: Any, reserve: Any) -> Any:
        rows = list(indices)
        if self._dataset is not self._table:
            locate = Locator().locate
            tables, places = zip(*(locate(self._dataset, index) for index in rows))
            rows = list(places) if all(table is self._table for table in tables) else []
        # A graph can't leave a worker, and the gradients of a repeated row would be added up in another order.
        if reserve is not None or (chosen := _as_tensor(rows)) is None or len(set(rows)) < len(rows):
            return None
        return self._select(chosen)


def is_in_graph(dataset: Any) -> bool:
    return type(dataset) is TensorDataset and any(getattr(each, "requires_grad", False) for each in dataset.tensors)
