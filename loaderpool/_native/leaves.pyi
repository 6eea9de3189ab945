from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from loaderpool._native.memory import Region

_T = TypeVar("_T")

@final
class LeafToSend:
    """Stands for a leaf that is only going to be sent."""

class Deferred:
    """Stands for a sample's leaf that the stacker has write itself into its row of the batch."""

    @property
    def model(self) -> Any:
        """A leaf of the same class."""

    def make(self) -> Any:
        """The leaf itself."""

def use_torch(
    tensor: type,
    dtypes: Sequence[tuple[Any, np.dtype[Any], bool]],
    wrap: Callable[[Any], Any],
    export: Callable[[Any], Any],
    empty: Callable[..., Any],
    device: object,
    exchange_capsule: object,
) -> None: ...
def is_leaf(value: object) -> bool: ...
def overlaps(value: object) -> bool:
    """For a leaf whose memory is smaller than its elements."""

def watch_shared(test: Callable[[Any], bool] | None) -> None:
    """Tensors that pass `test` are left to the pickler's reducer."""

def leaf_bytes(leaf: object) -> bytes: ...
def copy_to_region(leaf: _T, allocate: Callable[[int], Region]) -> _T:
    """A copy that lives in `allocate(size)`. Dense layouts are kept."""

def copy_into(target: object, source: object) -> None: ...
