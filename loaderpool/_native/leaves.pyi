from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from loaderpool._native.memory import Region

_T = TypeVar("_T")

@final
class Sketch:
    """Stands for a leaf that is only going to be sent."""

def use_torch(
    tensor: type,
    dtypes: Sequence[tuple[Any, np.dtype[Any], bool]],
    wrap: Callable[[Any], Any],
    export: Callable[[Any], Any],
    empty: Callable[[list[int], Any], Any],
    exchange_capsule: object,
) -> None: ...
def is_leaf(value: object) -> bool: ...
def leaf_bytes(leaf: object) -> bytes: ...
def copy_to_region(leaf: _T, allocate: Callable[[int], Region]) -> _T:
    """A copy that lives in `allocate(size)`. Dense layouts are kept."""

def copy_into(target: object, source: object) -> None: ...
