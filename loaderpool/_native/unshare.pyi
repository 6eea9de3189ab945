from collections.abc import Callable
from typing import Any

class Walk:
    """One call's state."""

def unshare(
    box: list[Any], framework: Callable[[], Any], copy_other: Callable[[Any], Any], pairs: list[list[Any]] | None
) -> Any:
    """The first value in `box`. `copy_other` gets containers of other classes, and `pairs` each copy and its original."""
