from collections.abc import Sequence
from typing import Any, Final, final

class Outcome:
    BATCH: Final[int]
    FAILED: Final[int]
    BROKEN: Final[int]
    ENDED: Final[int]
    DIED: Final[int]

class Reply:
    worker: int
    outcome: int
    generation: int
    number: int
    samples: int
    cost: int
    busy_ns: int
    fetch_ns: int
    load_ns: int
    notes: Any
    value: Any
    def __init__(self, worker: int, outcome: int, number: int = 0) -> None: ...
    def open(self) -> Any: ...
    def fail(self, error: BaseException | None) -> None: ...

@final
class Task:
    number: int
    place: int
    indices: Any
    names: Sequence[Any] | None
    worker: int
    reply: Reply | Any
    wants_snapshot: bool
    one_by_one: bool
    kills: tuple[int, ...]
    omit: dict[int, BaseException] | None
    def __init__(self, number: int, place: int = 0, indices: Any = None, names: Any = None) -> None: ...
