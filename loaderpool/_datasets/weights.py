"""A mixture's weights as whole numbers, so that every way to write the same shares gives the same draws."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from loaderpool._errors import show
from loaderpool._options import whole_number

Phases = list[tuple[int, list[int]]]  # each one's first draw, and its weights

_MOST = 2**62  # of a phase's sum


def _fraction(name: str, weight: Any) -> Fraction:
    """For a float, a simple one that rounds to it: 0.7 is 7/10, also as a float32."""
    weight = np.asarray(weight)[()] if getattr(weight, "ndim", None) == 0 else weight
    if not issubclass(type(weight), numbers.Real | Decimal | np.bool_):
        raise TypeError(f"{name} should be a number, but is {show(weight)}")
    if not (math.isfinite(weight) and weight >= 0):
        raise ValueError(f"{name} should be finite and not negative, but is {weight}")
    if not isinstance(weight, float | np.floating):
        return Fraction(weight.item() if isinstance(weight, np.generic) else weight)
    exact = Fraction(float(weight))
    simpler = (exact.limit_denominator(10**digits) for digits in range(16))
    return next((each for each in simpler if type(weight)(each.numerator / each.denominator) == weight), exact)


def _whole_numbers(name: str, weights: Any, lengths: list[int]) -> list[int]:
    if isinstance(weights, str | Mapping | set) or not hasattr(weights, "__iter__"):
        raise TypeError(f"{name} should be a list with a number for each dataset, but is {show(weights)}")
    shares = [_fraction(f"{name}[{number}]", weight) for number, weight in enumerate(weights)]
    if len(shares) != len(lengths):
        raise ValueError(f"{name} has {len(shares)} numbers for {len(lengths)} datasets")
    for number, (share, length) in enumerate(zip(shares, lengths)):
        if share and not length:
            raise ValueError(f"datasets[{number}] is empty, so {name}[{number}] should be 0")
    if not (total := sum(shares)):
        raise ValueError(f"{name} should have a number above 0")
    shares = [share / total for share in shares]
    scale = min(math.lcm(*(share.denominator for share in shares)), _MOST)
    return [math.ceil(share * scale) for share in shares]


def phases_of(weights: Any, lengths: list[int]) -> Phases:
    """A phase that changes nothing is left out."""
    if not isinstance(weights, Mapping):
        return [(0, _whole_numbers("weights", weights, lengths))]
    given: dict[int, list[int]] = {}
    for key, shares in weights.items():
        is_from_json = isinstance(key, str) and key.isdecimal()
        first = whole_number("each key of weights, a phase's first draw,", int(key) if is_from_json else key)
        if first in given:
            raise ValueError(f"weights has two phases that start at draw {first}")
        given[first] = _whole_numbers(f"weights[{first}]", shares, lengths)
    if 0 not in given:
        raise ValueError("weights needs a phase that starts at draw 0")
    phases: Phases = []
    for first, shares in sorted(given.items()):
        if not phases or shares != phases[-1][1]:
            phases.append((first, shares))
    return phases
