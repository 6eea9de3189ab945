from collections.abc import Sequence
from typing import Any, Final, final

class Outcome:
    BATCH: Final[int]
    FAILED: Final[int]
    BROKEN: Final[int]
    ENDED: Final[int]
    DIED: Final[int]

class Reply:
    """A worker's answer to one task. Its value is the batch or the error."""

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
    def open(self) -> Any:
        """The value. If that raises, it may be called again."""
    def fail(self, error: BaseException | None) -> None:
        """Lets go of the batch, and puts the error in its place."""

@final
class Task:
    """One batch to make, from the moment its indices are drawn until it is delivered."""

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
