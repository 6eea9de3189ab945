"""What `Pack` and `Mix` both ask of a dataset."""

from collections.abc import Mapping
from typing import Any

from loaderpool._compat import Known, framework


def by_position(name: str, dataset: Any) -> Any:
    """The dataset, or for a pandas Series its values, since that would take an index for a label."""
    kind = type(dataset)
    if framework().is_stream(dataset) or not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(f"{name} should be a map-style dataset, with __getitem__ and __len__, not a {kind.__name__}")
    if isinstance(dataset, str):
        raise TypeError(f"{name} should be a dataset, but is a str. Nothing here reads files: load it first")
    has_names = isinstance(dataset, Mapping) and isinstance(next(iter(dataset), None), str)
    if has_names or (Known.PANDAS.includes(dataset) and dataset.ndim == 2):
        raise TypeError(f"{name} is a {kind.__name__}, which is indexed by name. Give it one split, or one column")
    return dataset.to_numpy() if Known.PANDAS.includes(dataset) else dataset
