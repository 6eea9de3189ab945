"""Arithmetic on whole batches, where each library gives the same bits for one number as for many."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from loaderpool._native.rows import Irregular, calculate

INT64 = np.dtype(np.int64)
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "/", "mod": "%"}
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"

Kernel = Callable[[Any, Any], Any]


def _on_floats(function: Kernel, left: Any, right: Any) -> Any:
    try:
        with np.errstate(all="raise"):
            return function(left, right)
    except FloatingPointError as error:  # the libraries differ in what they do about it
        raise Irregular(f"there is {error}") from None


def _divide(left: Any, right: Any) -> Any:
    if not right.all():  # Python raises even for a NaN, which sets no flag
        raise Irregular("there is a division by zero")
    return left / right


def _on_integers(sign: str, left: Any, right: Any) -> Any:
    if left.shape != right.shape:
        left, right = map(np.ascontiguousarray, np.broadcast_arrays(left, right))
    return calculate(sign, left, right)


def kernel_for(name: str, dtypes: list[np.dtype[Any]], result: np.dtype[Any]) -> tuple[Kernel, np.dtype[Any]] | None:
    """With the dtype that both sides are to have. Integers get 64 bits, and are then cast, which finds an overflow."""
    kinds = {dtype.kind for dtype in dtypes}
    if name in COMPARISONS:  # between floats of two sizes, each library rounds another side
        common = INT64 if kinds <= set("biu") else dtypes[0] if dtypes[0] == dtypes[1] == np.float64 else None
        return None if common is None else (getattr(operator, name), common)
    if result.kind == "f" and name in ("add", "sub", "mul", "truediv"):
        return partial(_on_floats, _divide if name == "truediv" else getattr(operator, name)), result
    if result.kind == "f" and name == "neg":
        return lambda left, right: -left, result
    if result.kind in "iu" and name == "neg":
        return lambda left, right: _on_integers("-", right, left), INT64
    if result.kind in "iu" and name in _SIGNS:
        return partial(_on_integers, _SIGNS[name]), INT64
    return None
