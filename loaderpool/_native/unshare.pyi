from collections.abc import Callable
from typing import Any

class Walk:
    """One call's state."""

def unshare(
    framework: Callable[[], Any], copy_other: Callable[[Any], Any], pairs: list[list[Any]] | None, box: list[Any]
) -> Any:
    """The first value in `box`. `copy_other` gets other classes of container, and `pairs` each copy and original."""
