"""What the training process and its workers say to each other, whichever pool carries it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, Final, NamedTuple

from loaderpool._changes import Fingerprint
from loaderpool._errors import ignoring
from loaderpool._marks import Cursor, Mark
from loaderpool._native.tasks import Reply
from loaderpool._objects import Place
from loaderpool._options import Options
from loaderpool._random import Seeds

READ_ALONE: Final = "alone"  # in place of a stream task's indices: the other workers have stopped reading


class Role(Enum):
    """Where a worker gets its samples."""

    INDEXED = auto()  # from the dataset, by a task's indices
    STREAM = auto()  # from its own iterator over the dataset
    FEEDER = auto()  # from a Feed's source. Its batches are the raw items
    TRANSFORM = auto()  # from a Feed's transform, applied to a task's items

    @property
    def title(self) -> str:
        """What messages add about such a worker."""
        return " (it is the Feed's feeder)" if self is Role.FEEDER else ""


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker needs for its whole life."""

    id: int
    role: Role
    dataset: Any
    options: Options
    batched: bool
    needs_framework: bool

    @property
    def roots(self) -> dict[str, Any]:
        """The user's objects that make a batch, by name."""
        return {"dataset": self.dataset, "collate_fn": self.options.collate_fn}


class Difference(NamedTuple):
    """Something that the training process has changed since a worker took its copy."""

    place: Place
    was_empty: bool  # it was None, or absent
    new: Fingerprint | None
    in_place: bool = False  # the worker is to set it, unless it has changed it itself
    old: Fingerprint | None = None
    pickled: bytes | None = None
    may_be_scratch: bool = False  # it is, if a worker has changed it too


@dataclass(frozen=True)
class RngHandoff:
    """What a worker needs to go on with another's random numbers."""

    global_states: dict[str, Any]
    owned_states: dict[str, Any]
    rng: Any  # that of `loaderpool.rng()`, if it has been used
    passes: int
    first_batch: Any = None  # its indices
    first_number: int = 0
    unmoved: dict[str, int | None] = field(default_factory=dict)  # the turns of owned generators that await a new seed


class ChangeReport(NamedTuple):
    has: list[bool]  # for each Difference
    handoff: RngHandoff


class UnsplitEvidence(NamedTuple):
    """Comes with a stream's first batches and with its end, if it hasn't asked which worker it is in."""

    digest: bytes
    more_follow: bool
    may_be_split: bool = False  # all the same, by a worker_init_fn or through something that the workers share


@dataclass(frozen=True)
class EpochStart:
    """What a worker needs for one epoch."""

    seeds: Seeds
    options: dict[str, Any]  # `Options.followed()`
    dataset_epoch: int | None = None  # what the loader has told its own copy of the dataset
    named: bool = False  # that came from the user, and not from a loaded state
    drops_earlier: bool = False  # tasks of earlier epochs needn't be finished
    mark: Mark = field(default_factory=Mark)  # where its stream goes on
    reads_alone: bool = False  # the other workers leave the stream to this one
    turns: dict[str, int] | None = None  # for new workers, of the generators that the dataset owns
    epoch: int = 0
    replays: bool = False  # batches are made again, to be compared
    # With either of these, it is no epoch but a step between two.
    differences: list[Difference] | None = None  # its one task is answered with a ChangeReport
    handoff: RngHandoff | None = None


class RestartCause(Enum):
    OTHER_ITEMS = auto()
    TOO_SHORT = auto()


@dataclass
class Notes:
    """The rare parts of a reply. Offsets count from the start of the batch."""

    SLOWEST_KEPT: ClassVar = 5
    skipped: dict[int, BaseException] = field(default_factory=dict)
    slow: list[tuple[float, int]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    drew_from: str | None = None  # in a replay, a generator that the dataset owns
    unasked: UnsplitEvidence | None = None
    has_asked: bool = False  # for the first time, in this batch
    shortcut: tuple[str | None, str | None] | None = None  # the name of the one that is in use, and a hint
    other_threads: float = 0.0  # CPU seconds, since the last such note, of threads that libraries have started
    mark: Mark | None = None  # of its stream, without the failures, if more has changed than the count of batches
    failures: list[tuple[int, int, int]] = field(default_factory=list)  # those of the mark that are new or changed
    live: Cursor | None = None  # of the stream, if that is in this process
    anew: RestartCause | None = None  # why the stream is at its start, and not at the mark that it was given


def discard(reply: Reply) -> None:
    """Only unpickling hands back what a batch holds of a worker that lives on, such as a CUDA tensor."""
    with ignoring(Exception):
        reply.open()
    reply.fail(None)
