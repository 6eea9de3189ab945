from collections.abc import Callable
from typing import final

@final
class Tripwire:
    """`on_change` gets the numbers of the memories that differ from now, at each check. It may set a new wire."""

    def __init__(self, memories: list[memoryview], on_change: Callable[[list[int]], object]) -> None: ...
