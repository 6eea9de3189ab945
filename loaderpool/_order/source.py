"""Where tasks come from. A Source describes all epochs, and opens an EpochOrder for each."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from loaderpool._compat import framework
from loaderpool._errors import raise_if_from_handler
from loaderpool._marks import Mark, Start
from loaderpool._options import Options
from loaderpool._protocol import Notes, Reply, Role, Task
from loaderpool._random import KeyedSeeds

from .checkpoint import Checkpoint, Position
from .rng_log import RngLog
from .sampler_chain import SamplerChain
from .shuffle import Layout

Preview = Callable[..., list[Task]]  # the next tasks, as many as that finds enough
LogMaker = Callable[[Start], RngLog]


def length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError) as error:
        raise_if_from_handler(error)
        return None


@dataclass(frozen=True)
class Inputs:
    """What a loader reads, at one moment."""

    dataset: Any
    options: Options
    batched: bool
    sampler: Any = None  # gives single indices if there is a `grouper`, else what a task gets. Streams have none
    grouper: Any = None  # a batch sampler that does nothing but group the indices, which we do in its place
    shuffle: str = "sequential"
    shard: tuple[int, int] | None = None
    skip_batches: int = 0
    reads_for_all: bool = False  # a framework hands this rank's batches out to the others


@dataclass(frozen=True)
class Opening:
    epoch: int
    sampler_epoch: int | None
    make_log: LogMaker
    loaded: Checkpoint | None
    resumed: Checkpoint | None  # the same, if this epoch goes on from its position
    previous: "EpochOrder | None"  # if this epoch follows that one with no load between
    new_workers: bool

    @property
    def position(self) -> Position:
        return self.resumed.position if self.resumed else Position()


class EpochOrder(ABC):
    """One epoch's tasks, and the account of which have been delivered."""

    exhausted = False
    error: BaseException | None = None  # why it is exhausted early
    turn = 0  # the worker that gets the first task
    saving = False  # states are being taken in mid-epoch, so snapshots are worth their cost
    closed = False
    reads_alone = False  # one worker reads a stream for all
    # After a resume in mid-epoch: has True if the sampler or any stream had to start anew, and False if any resumed.
    anew: frozenset[bool] = frozenset()

    @abstractmethod
    def pull(self) -> Task | None:
        """None if there is no task just now."""

    def delivered(self, task: Task, notes: Notes | None) -> None:
        """Must change the position in its last statement, with no call after it: see `Pipeline.hand_over`."""
        raise NotImplementedError

    @abstractmethod
    def position(self, fresh: bool = False) -> Position:
        """`fresh` is worth a snapshot, if that saves a resume some reading."""

    def check_start(self, preview: Preview, may_be_shorter: bool) -> None:  # noqa: B027
        """Before its first batch: settles `anew` and who reads a stream, if that takes the workers' first replies."""

    @property
    def finished(self) -> bool:
        """Whether it has run out, and every batch has been delivered."""
        return self.exhausted

    def left_at(self) -> Mark:
        """Where a sampler stands once the epoch is closed and its prefetch taken back."""
        return Mark()

    @property
    def moved_sampler_epoch(self) -> bool:
        """Whether a sampler has advanced its epoch itself, so that the change is no set_epoch."""
        return False

    def number_of(self, task: Task) -> int:
        """Which batch of the epoch the task that was delivered last is."""
        return task.number

    def mark_for(self, worker: int) -> Mark:
        """Where that worker's stream starts."""
        return Mark()

    def ended(self, task: Task, notes: Notes | None) -> None:
        """The task's worker has no more."""
        raise NotImplementedError

    def connect(self, submit: Callable[[int, Task], None]) -> None:  # noqa: B027
        """The epoch starts. `submit` reaches the source's own workers, whose replies come to `receive`."""

    def receive(self, reply: Reply) -> None:
        raise NotImplementedError

    def take_back_prefetch(self) -> None:  # noqa: B027
        """Before the next epoch: undoes what reading ahead did to the user's objects."""

    def remark(self) -> tuple[str, bool]:
        """What the stats should say of it so far, and whether that is worth a warning."""
        return "", False

    def set_aside(self) -> None:
        """Another pass begins, and this one may go on later. Like `close`, but it keeps what it reads from."""
        self.close(ran_out=False)

    def close(self, ran_out: bool) -> None:
        """`position` still works afterwards."""
        self.closed = True


class Source(ABC):
    kind: ClassVar[str]
    role: ClassVar[Role]
    helpers: ClassVar[tuple[Role, ...]] = ()  # workers of its own, after those that make the batches
    any_worker: ClassVar[bool] = True  # can make any batch
    has_indices: ClassVar[bool] = False
    read_once: ClassVar[bool] = False
    computes_shard: ClassVar[bool] = False  # or else every rank reads the whole order, and it is dealt out
    computes_ahead: ClassVar[bool] = False  # opening a later epoch changes nothing

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.dataset, self.options = inputs.dataset, inputs.options
        self.samplers = SamplerChain(inputs.sampler, inputs.dataset)
        group = (0, 1) if inputs.reads_for_all else framework().rank_and_count()
        self._is_divided = inputs.shard is not None and inputs.shard[1] > 1
        self.is_dealt = self._is_divided and not self.computes_shard
        # Whose position this is.
        self.rank, self.world_size = ((self.computes_shard or self.is_dealt) and inputs.shard) or group

    @property
    def seed_rank(self) -> int:
        """Ranks that load the same part of the data have the same."""
        if self.inputs.shard is not None:
            return self.inputs.shard[0]
        return self.rank if self.world_size == 1 or (rank := self.samplers.rank) is None else rank

    def seeds(self, seed: int, epoch: int) -> KeyedSeeds:
        return KeyedSeeds(seed, epoch, self.seed_rank, self.inputs.shard is not None)

    @property
    def used_up_by_reading(self) -> bool:
        return True

    @property
    def in_order(self) -> bool:
        return self.options.in_order or self._is_divided  # one rank's state can stand for all only then

    def size(self) -> int | None:
        return None

    def layout(self, size: int, regroups: bool) -> Layout:
        """Of an order that is read whole. Unless it `regroups` them, batches stay whole, and each is one place."""
        options, shard = self.options, (self.rank, self.world_size) if self.is_dealt else (0, 1)
        return Layout(size, (regroups and options.batch_size) or 1, options.drop_last, *shard)

    def batch_count(self) -> int:
        """Raises TypeError if it isn't known."""
        return self.layout(len(self.dataset), regroups=True).steps()

    @abstractmethod
    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        """The fields of its Identity that must be ours to go on from the middle of that epoch."""

    def accept(self, saved: Checkpoint, make_log: LogMaker) -> Checkpoint:
        """The last word on a state that fits. It may raise ValueError, or drop what this loader can't use."""
        return saved

    def batches_left(self, saved: Checkpoint) -> int | None:
        """In its epoch, if that may be another number than when it was saved."""
        return None

    def problem_with(self, saved: Checkpoint) -> str:
        """Why no loader like this one could ever go on from that state, if that is so."""
        return ""

    def leave_at(self, loaded: Checkpoint, make_log: LogMaker) -> int | None:
        """Readies the samplers for the pass after one that stopped there. Returns the epoch that they counted to."""
        return None

    def position_before(self, make_log: LogMaker) -> Position:
        """Of an epoch that hasn't opened."""
        return Position()

    def task_at(self, epoch: int, number: int, start: Mark) -> Task:
        """Of an epoch that began at `start`. It changes nothing."""
        raise ValueError(
            "With a sampler or batch_sampler, replay knows only the last batch that was delivered and the last that "
            "failed, since reading the sampler again might change it. The loader's own order has no such limit."
        )

    @abstractmethod
    def open(self, opening: Opening) -> EpochOrder: ...
