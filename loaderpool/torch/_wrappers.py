"""Seeing through the `__getitems__` of `Subset` and `StackDataset`, which hides the sample that is being loaded."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import StackDataset, Subset

from loaderpool._compat import Parts, is_unpatched

from ._locator import PLAIN_SEQUENCES


def _behaves_as(dataset: Any, kind: type) -> bool:
    methods = "__getitem__", "__getitems__"
    inherited = all(getattr(type(dataset), name, None) is getattr(kind, name) for name in methods)
    return inherited and is_unpatched(dataset, *methods)


def wrapped(dataset: Any) -> list[Any] | None:
    for kind in Subset, StackDataset:
        if getattr(type(dataset), "__getitems__", None) is kind.__getitems__:
            if type(dataset).__getitem__ is not kind.__getitem__:
                return None
            inner = [dataset.dataset] if kind is Subset else dataset.datasets
            return list(inner.values() if isinstance(inner, dict) else inner)
    return []


def parts(dataset: Any) -> Parts | None:
    if not callable(getattr(dataset, "__getitems__", None)):
        return Parts([dataset], next)
    if _behaves_as(dataset, Subset) and type(dataset.indices) in PLAIN_SEQUENCES:
        inner = parts(dataset.dataset)
        return inner and Parts([Subset(each, dataset.indices) for each in inner.datasets], inner.join)
    return _parts_of_stack(dataset.datasets) if _behaves_as(dataset, StackDataset) else None


def _parts_of_stack(datasets: Any) -> Parts | None:
    keyed = isinstance(datasets, dict)
    found = [each for each in map(parts, datasets.values() if keyed else datasets) if each is not None]
    if len(found) < len(datasets):
        return None

    def join(values: Iterator[Any]) -> Any:
        fields = [each.join(values) for each in found]
        return dict(zip(datasets, fields)) if keyed else tuple(fields)

    return Parts([dataset for each in found for dataset in each.datasets], join)
