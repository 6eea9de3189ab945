"""Single values as users write them, made clean or refused by name."""

import math
import numbers
import operator
import reprlib
from typing import Any

import numpy as np

from .errors import raise_if_from_handler


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} should be an integer, but got {name}={value}")
    try:
        number = operator.index(value)
    except TypeError as error:
        raise_if_from_handler(error)
        raise _WrongType(f"{name} should be an integer, but got {name}={reprlib.repr(value)}") from None
    if number < least:
        wanted = {0: "non-negative", 1: "a positive integer value"}.get(least, f"at least {least}")
        raise ValueError(f"{name} should be {wanted}, but got {name}={number}")
    if number > most:
        raise ValueError(f"{name} should be at most {most}, but got {name}={number}")
    return number


def flag(name: str, value: Any) -> bool:
    """A string is refused, because "False" would count as true."""
    if value is None or isinstance(value, np.bool_ | numbers.Integral):
        return bool(value)
    raise _WrongType(f"{name} should be a boolean value, but got {name}={reprlib.repr(value)}")


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise _WrongType(f"{name} should be a number of seconds, but got {name}={reprlib.repr(value)}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} option should be non-negative, but got {name}={value}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class _WrongType(TypeError, ValueError):
    """torch raises ValueError for some options of the wrong type and TypeError for others."""
