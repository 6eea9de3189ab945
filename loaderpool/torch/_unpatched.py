"""Telling whether an object of a library's still does what that library wrote."""

import bisect
import sys
from types import FunctionType
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def is_unpatched(value: Any, *methods: str) -> bool:
    """Whether each of the methods that it has is still the one in the file of the class that has it."""
    for name in methods:
        if name in vars(value):
            return False
        if (owner := next((kind for kind in type(value).__mro__ if name in vars(kind)), None)) is not None:
            method = getattr(vars(owner)[name], "__func__", vars(owner)[name])
            if (
                type(method) is not FunctionType
                or method.__code__.co_filename != sys.modules[owner.__module__].__file__
            ):
                return False
    return True


class Locator:
    """Finds a sample under any nesting of `Subset` and `ConcatDataset`. It lasts for one epoch."""

    def __init__(self) -> None:
        self._unpatched: dict[int, Any] = {}

    def locate(self, dataset: Any, index: Any) -> tuple[Any, Any]:
        """The dataset that has the sample, and its index there."""
        while (kind := type(dataset)) is Subset or kind is ConcatDataset:
            if id(dataset) not in self._unpatched:
                if not is_unpatched(dataset, "__getitem__", "__getitems__"):
                    break
                self._unpatched[id(dataset)] = dataset
            if isinstance(index, list):
                break
            if kind is Subset:
                dataset, index = dataset.dataset, dataset.indices[index]
            elif index < 0:
                break
            else:
                part = bisect.bisect_right(ends := dataset.cumulative_sizes, index)
                dataset, index = dataset.datasets[part], index - ends[part - 1] if part else index
        return dataset, index
