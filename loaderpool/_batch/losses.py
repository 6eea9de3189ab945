"""Collating loses nothing: a key that the first sample lacks is found, and a value that doesn't fit gets room."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from loaderpool._compat import framework
from loaderpool._errors import ignoring, show
from loaderpool._objects import tree


def widened(values: Sequence[Any], result: Any, stays: tuple[Any, ...]) -> Any:
    """`result`, which is `values` collated, with a wider dtype for each field in which a value has changed.

    Raises KeyError if it lacks a key, and OverflowError if no dtype will do. The types in `stays` have a rule of the
    program's own.
    """
    first = values[0]
    if isinstance(first, (str, bytes, *stays)):
        return result
    if isinstance(first, Mapping):
        for key in (key for value in values if len(value) > len(first) for key in value if key not in first):
            raise KeyError(key)
        if not isinstance(result, Mapping):
            return result
    elif not (tree.is_sequence(first) and tree.is_sequence(result)):
        return _widened_leaf(values, result)
    fields = {key: widened([value[key] for value in values], part, stays) for key, part in tree.children(result)}
    if all(fields[key] is part for key, part in tree.children(result)):
        return result
    return tree.rebuild(result, fields if isinstance(result, Mapping) else list(fields.values()))


def _widened_leaf(values: Sequence[Any], result: Any) -> Any:
    if not hasattr(result, "dtype") or len({*map(getattr, values, repeat("dtype"), map(type, values))}) == 1:
        return result
    if _first_changed(values, result) is None:
        return result
    if framework().is_tensor(result):
        result = framework().stack_widely(values)
    if (row := _first_changed(values, result)) is not None:
        raise OverflowError(f"no dtype holds all the values, and {result.dtype} would change {show(values[row])}")
    return result


def _first_changed(values: Sequence[Any], result: Any) -> int | None:
    with ignoring(TypeError, RuntimeError):  # NumPy can't read every tensor
        return next((row for row, value in enumerate(values) if _differ(_numbers(value), _numbers(result[row]))), None)
    return None


def _numbers(value: Any) -> Any:
    if framework().is_tensor(value):
        value = (value.detach().double() if value.is_floating_point() else value.detach()).numpy(force=True)
    return np.asarray(value)


def _differ(before: Any, after: Any) -> bool:
    if before.dtype.kind not in "biuf" or after.dtype.kind not in "biuf" or before.shape != after.shape:
        return False
    wide = before.astype(np.longdouble), after.astype(np.longdouble)
    # Rounding a double to a single is what anyone expects.
    return not np.allclose(*wide, rtol=1e-6 * (before.dtype.kind == "f"), atol=1e-37, equal_nan=True)
