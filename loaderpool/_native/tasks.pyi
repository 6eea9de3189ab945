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
    cost: int  # of keeping it, against the pool's budget
    busy_ns: int
    fetch_ns: int
    load_ns: int  # fetching and collating
    notes: Any
    value: Any
    def __init__(self, worker: int, outcome: int, number: int = 0) -> None: ...
    def open(self) -> Any: ...
    def fail(self, error: BaseException | None) -> None: ...

@final
class Task:
    number: int
    place: int  # of its first sample in the epoch
    indices: Any  # or another worker's Reply, whose value stands for them. An unbatched one may be Indices of one
    names: Sequence[Any] | None  # what messages call its samples. A stream's have none
    worker: int
    reply: Reply | Any
    wants_snapshot: bool  # of the stream's own state, whatever it costs
    one_by_one: bool  # try each sample alone first, to find the one that kills workers
    kills: tuple[int, ...]  # the offsets at which workers have died
    omit: dict[int, BaseException] | None
    def __init__(self, number: int, place: int = 0, indices: Any = None, names: Any = None) -> None: ...
