"""Finding a sample under torch's wrappers."""

import bisect
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from loaderpool._compat import is_unpatched

PLAIN_SEQUENCES = frozenset({list, tuple, range, np.ndarray, torch.Tensor})  # indexing them runs no code of the user's


class Locator:
    """Finds a sample under any nesting of `Subset` and `ConcatDataset`. It looks for patches only once."""

    def __init__(self) -> None:
        self._unpatched: dict[int, Any] = {}

    def locate(self, dataset: Any, index: Any) -> tuple[Any, Any]:
        """The dataset that has the sample, and its index there. It stops where going on would run the user's code."""
        while (kind := type(dataset)) is Subset or kind is ConcatDataset:
            if id(dataset) not in self._unpatched:
                if not is_unpatched(dataset, "__getitem__", "__getitems__"):
                    break
                self._unpatched[id(dataset)] = dataset
            if isinstance(index, list):
                break
            if kind is Subset:
                if type(indices := dataset.indices) not in PLAIN_SEQUENCES:
                    break
                dataset, index = dataset.dataset, indices[index]
            elif index < 0 or type(dataset.datasets) not in PLAIN_SEQUENCES:
                break
            else:
                part = bisect.bisect_right(ends := dataset.cumulative_sizes, index)
                dataset, index = dataset.datasets[part], index - ends[part - 1] if part else index
        return dataset, index
