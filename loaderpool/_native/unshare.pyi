from collections.abc import Callable
from typing import Any

class Walk: ...

def unshare(
    framework: Callable[[], Any], copy_other: Callable[[Any], Any], pairs: list[list[Any]] | None, box: list[Any]
) -> Any: ...
