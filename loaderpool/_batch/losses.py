"""What the default collation loses without a word: keys that the first sample lacks, and values that don't fit."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from loaderpool._common import framework, show, tree

Loss = tuple[tuple[Any, ...], int, str]  # the field, the sample's row, and what happened to it


def dropped_key(first: Mapping[Any, Any], other: Mapping[Any, Any]) -> str | None:
    for key in other:
        if key not in first:
            return f"loses the key {show(key)}, since the batch's first sample lacks it"
    return None


def _numbers(value: Any) -> Any:
    if framework().is_tensor(value):
        value = (value.detach().double() if value.is_floating_point() else value.detach()).numpy(force=True)
    return np.asarray(value)


def _has_changed(value: Any, row: Any) -> bool:
    before, after = _numbers(value), _numbers(row)
    if before.dtype.kind not in "biuf" or after.dtype.kind not in "biuf" or before.shape != after.shape:
        return False
    wide = before.astype(np.longdouble), after.astype(np.longdouble)
    # Rounding a double to a single is what anyone expects.
    return not np.allclose(*wide, rtol=1e-6 * (before.dtype.kind == "f"), atol=1e-37, equal_nan=True)


def find_loss(values: Sequence[Any], result: Any, path: tuple[Any, ...]) -> Loss | None:
    first = values[0]
    if isinstance(first, Mapping):
        for row, value in enumerate(values):
            if what := dropped_key(first, value):
                return path, row, what
    if isinstance(first, Mapping) or tree.is_sequence(first):
        found = (
            find_loss([value[key] for value in values], result[key], (*path, key)) for key, _ in tree.children(first)
        )
        return next(filter(None, found), None)
    if hasattr(result, "dtype") and len({*map(getattr, values, repeat("dtype"), map(type, values))}) > 1:
        for row, value in enumerate(values):
            if _has_changed(value, result[row]):
                kind = getattr(value, "dtype", type(value).__name__)
                return path, row, f"is changed, since it is {kind} and the batch is {result.dtype}"
    return None
