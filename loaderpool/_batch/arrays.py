"""`Arrays`: a dataset over columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loaderpool._compat import framework, package_of


class Arrays:
    """A dataset over arrays, memory maps or tensors of one length. A loader gathers a whole batch of it at once.

    Any other column, such as a list or one of a data frame's, becomes a NumPy array.

    Args:
        *columns: With `Arrays(x, y)`, sample `i` is the tuple `(x[i], y[i])`.
        **named: With `Arrays(x=x, y=y)`, it is a dict. Give all columns in the same way.
    """

    __module__ = "loaderpool"

    def __init__(self, /, *columns: Any, **named: Any) -> None:
        if bool(columns) == bool(named):
            raise TypeError("Arrays takes one or more columns, either all by position or all by name")
        self._names = tuple(named) or None
        given = dict(enumerate(columns)) if columns else named
        self._columns = tuple(_as_column(name, column) for name, column in given.items())
        lengths = {name: len(column) for name, column in zip(given, self._columns)}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of Arrays should have one length, but have {lengths}")

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        rows = tuple(column[index] for column in self._columns)
        return rows if self._names is None else dict(zip(self._names, rows))

    def __repr__(self) -> str:
        return f"<Arrays of {len(self)} rows in {len(self._columns)} columns>"


def _as_column(name: object, column: Any) -> Any:
    if not (isinstance(column, np.ndarray) or framework().is_tensor(column)):
        if isinstance(column, Mapping):
            raise TypeError(f"Column {name!r} of Arrays is a mapping. To make its values the columns, put ** before it")
        column = np.asarray(column)
    if not column.ndim:
        raise ValueError(f"Column {name!r} of Arrays should have a row for each sample, but is a single value")
    return column


def is_table_of_columns(dataset: Any) -> bool:
    """Whether indexing it gives a column, where a loader wants a row."""
    if isinstance(dataset, Mapping):
        return isinstance(next(iter(dataset), None), str)
    return package_of(type(dataset).__module__) in ("pandas", "polars", "pyarrow") and hasattr(dataset, "columns")
