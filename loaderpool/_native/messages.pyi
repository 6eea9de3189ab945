from typing import Any, Final, final

from loaderpool._native.descriptor import Descriptor

class Request:
    BEGIN: Final[int]
    SLAB: Final[int]
    TASK: Final[int]
    ABANDON: Final[int]

class SlabId:
    INLINE: Final[int]
    SINGLE_USE: Final[int]

@final
class Message:
    kind: int
    generation: int
    number: int
    place: int
    one_by_one: int
    wants_snapshot: int
    slab: int
    size: int
    samples: int
    trimmed: int
    busy_ns: int
    fetch_ns: int
    load_ns: int
    body: Any
    notes: bytes
    descriptor: Descriptor | None
    def __init__(
        self, kind: int, *, generation: int = 0, slab: int = ..., body: Any = b"", descriptor: Descriptor | None = None
    ) -> None: ...
    def answer(self, outcome: int, body: bytes) -> Message: ...
