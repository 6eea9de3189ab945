from typing import Any

from loaderpool._native.spans import Reader, Writer

def outline(value: object) -> Writer | None:
    """None if it takes pickle."""

def is_outline(reader: Reader) -> bool:
    """And whether any tensors in it can be built yet."""

def fill_in(reader: Reader) -> Any: ...
