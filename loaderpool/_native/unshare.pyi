from collections.abc import Callable
from typing import Any

class Walk:
    """One call's state."""

def unshare(
    box: list[Any],
    is_private: Callable[[Any], bool],
    copy_leaf: Callable[[Any], Any],
    copy_other: Callable[[Any], Any],
    pairs: list[list[Any]] | None,
) -> Any:
    """The first value in `box`. The first two functions get tensors, and the last containers of other classes.

    `pairs` gets each copy that is made, with its original.
    """
