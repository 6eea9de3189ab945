"""What the main process and its workers say to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, Final

from loaderpool._order import EpochKeys

# Frames to a worker, with their words.
BEGIN: Final = 1  # none; the body is a pickled Begin
SLAB: Final = 2  # slab id; with its descriptor
TASK: Final = 3  # generation, number, place, probe, size of the keys' message (0 for a plain pickle)
# Frames from a worker. Their words are: generation, number, slab id, size, samples, busy nanoseconds, trimmed.
BATCH: Final = 4
FAILED: Final = 5  # this batch raised
BROKEN: Final = 6  # the worker can make no batch at all
ENDED: Final = 7  # its stream has no more

# Slab ids that name no slab on a shelf.
INLINE: Final = -1
SINGLE_USE: Final = -2


class Stage(IntEnum):
    """What a worker is doing. The same numbers are in csrc/board.h."""

    STARTING = 0
    INIT = 1
    IDLE = 2
    FETCH = 3
    COLLATE = 4
    PICKLE = 5
    LEAVING = 6


class Kind(Enum):
    MAP = "map"
    STREAM = "stream"
    FEED = "feed"


@dataclass(frozen=True)
class Job:
    """What a worker needs for its whole life. A Feed's feeder is the worker after the last."""

    dataset: Any
    kind: Kind
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    batched: bool
    batch_size: int | None
    drop_last: bool
    num_workers: int
    prefetch_factor: int
    threads: int
    for_torch: bool

    @property
    def makers(self) -> int:
        """How many make batches: the workers, or else the loop itself. It is also a feeder's number."""
        return max(self.num_workers, 1)


@dataclass(frozen=True)
class StreamMark:
    """How far one worker's stream has been delivered."""

    batches: int = 0
    snapshot: str | None = None
    ended: bool = False


@dataclass(frozen=True)
class Begin:
    """What a worker needs for one epoch."""

    keys: EpochKeys | None  # None in stock mode
    base_seed: int
    may_skip: bool
    dataset_epoch: int | None  # what the loader has told its own copy of the dataset
    mark: StreamMark = field(default_factory=StreamMark)


@dataclass
class Notes:
    """The rare parts of a reply. Offsets count from the start of the batch."""

    skipped: dict[int, BaseException] = field(default_factory=dict)
    slow: list[tuple[float, int]] = field(default_factory=list)
    snapshot: str | None = None
    no_snapshot_because: str | None = None
    last: bool = False  # the stream has ended, so its snapshot may already be of the next pass
    unsplit: bool = False  # the stream never asked which worker it is in


class Task:
    """One batch to make, from the moment its keys are drawn until it is delivered."""

    __slots__ = ("cost", "keys", "kills", "number", "omit", "place", "probe", "reply", "worker")

    def __init__(self, number: int, place: int, keys: Any) -> None:
        self.number = number
        self.place = place  # of its first sample in the epoch
        self.keys = keys
        self.worker = -1
        self.reply: Any = None
        self.cost = 0
        self.probe = False  # try each sample alone first, to find the one that kills workers
        self.kills: tuple[int, ...] = ()  # the offsets at which workers have died
        self.omit: dict[int, BaseException] | None = None


@dataclass(frozen=True)
class Death:
    worker: int
