"""`Feed`: a stream that one process reads and all workers transform."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

from loaderpool._marks import Anchor, Cursor, Mark
from loaderpool._protocol import Outcome, Reply, Role, Task, worker_info

from .checkpoint import Checkpoint, Position
from .dealt import DealtOrder
from .numbered import Drawn, NumberedOrder
from .source import EpochOrder, Inputs, LogMaker, Opening, Source

T_co = TypeVar("T_co", covariant=True)


class Feed(Generic[T_co]):
    """A dataset for a stream that can't be split, such as a queue, a cursor or one big file.

    One process reads the items, all workers transform them, and the batches keep the stream's order. Reading starts at
    the first `next()`, and an iterator that is dropped loses the items that it had read ahead. With `shard`, every rank
    reads all the items, so `source` must give the same on each, and transforms only its own.

    Args:
        source: Called once an epoch, in the reading process, to get an iterable of items. To resume in mid-epoch,
            that needs `state_dict` and `load_state_dict`.
        transform: Makes a sample from an item, in a worker.
    """

    __module__ = "loaderpool"

    def __init__(self, source: Callable[[], Iterable[Any]], transform: Callable[[Any], T_co]) -> None:
        if not callable(source):
            raise TypeError(f"source should be a function that returns an iterable, but got a {type(source).__name__}")
        if not callable(transform):
            raise TypeError(f"transform should be a function, but got a {type(transform).__name__}")
        self.source = source
        self.transform = transform

    def __iter__(self) -> Iterator[T_co]:
        info = worker_info.get_worker_info()
        if info is not None and info.num_workers > 1:
            raise RuntimeError(
                "Every worker would read the whole of this Feed. Give it to the loader itself, not inside another "
                "dataset."
            )
        return map(self.transform, self.source())


class FeedSource(Source):
    kind = "feed"
    role = Role.TRANSFORM
    helpers = (Role.FEEDER,)
    read_once = True
    in_order = True

    @staticmethod
    def accepts(inputs: Inputs) -> bool:
        return isinstance(inputs.dataset, Feed)

    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        return ["batch_size", "drop_last", "world_size", "rank"]

    def accept(self, saved: Checkpoint, make_log: LogMaker) -> Checkpoint:
        if problem := self.problem_with(saved):
            raise ValueError(problem)
        return saved

    def problem_with(self, saved: Checkpoint) -> str:
        if not (saved.is_mid_epoch and saved.position.mark.anchor.snapshot is None):
            return ""
        return (
            "This Feed can't resume in mid-epoch: what its source returns has no state_dict() and load_state_dict(), "
            "or has a shuffle buffer that those leave out, and it can't be read a second time. Give it those, or call "
            f"set_epoch({saved.epoch}) instead of loading the state."
        )

    def open(self, opening: Opening) -> EpochOrder:
        mark, options = opening.position.mark, self.options
        start = mark._replace(ended=True, anchor=Anchor()) if opening.position.finished else mark
        window = (options.num_workers * options.prefetch + 1) * (self.world_size if self.is_dealt else 1)
        order = _FeedOrder(start, options.makers, window)
        if opening.position.finished or not (self.is_dealt or opening.position.dealt):
            return order
        return DealtOrder(order, self, opening.position, self.inputs.batched)


class _FeedOrder(NumberedOrder):
    """The feeder's replies, whose items stand for indices. It reads up to `window` batches before they are needed."""

    def __init__(self, start: Mark, feeder: int, window: int) -> None:
        super().__init__(start, [])
        self._start, self._feeder, self._window = start, feeder, window
        self._submit: Callable[[int, Task], None] | None = None
        self._asked = self._drawn = 0
        self._read: deque[Reply] = deque()
        self._live: Cursor | None = None

    def mark_for(self, worker: int) -> Mark:
        return self._start if worker == self._feeder else Mark()

    def connect(self, submit: Callable[[int, Task], None]) -> None:
        self._submit = submit

    def receive(self, reply: Reply) -> None:
        self._read.append(reply)

    def _is_last(self, mark: Mark) -> bool:
        return mark.ended

    def _draw(self, head: Mark) -> Drawn | None:
        if head.ended:
            self.exhausted = True
            return None
        while self._submit is not None and self._asked < self._drawn + self._window:
            task = Task(self._asked)
            task.wants_snapshot, self._asked = self.saving, self._asked + 1
            self._submit(self._feeder, task)
        if not self._read:
            return None
        reply, self._drawn = self._read.popleft(), self._drawn + 1
        if reply.outcome != Outcome.BATCH:
            self.error, self.exhausted = reply.open(), True
            return None
        self._live = reply.notes.live if reply.notes else None
        place, stream = head.place + reply.samples, (reply.notes and reply.notes.mark) or head
        return reply, range(head.place, place), head.place, Mark(head.batches + 1, place, *stream[2:])

    def position(self, fresh: bool = False) -> Position:
        position = super().position()
        return replace(position, mark=self._live.freshened(position.mark)) if fresh and self._live else position

    def close(self, ran_out: bool) -> None:
        self.closed, self._submit = True, None
        self._read.clear()
