from collections.abc import Callable
from typing import final

@final
class Tripwire:
    def __init__(self, memories: list[memoryview], on_change: Callable[[list[int]], object]) -> None: ...
