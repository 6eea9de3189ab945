"""Where an epoch's tasks come from, and the account of which have been delivered."""

from collections import deque
from functools import cached_property
from itertools import pairwise
from typing import Any

from loaderpool._plan import Plan
from loaderpool._protocol import Notes, StreamMark, Task
from loaderpool._reply import Reply
from loaderpool._state import State

# The number of the next batch, the place of its first sample, the sampler's own state before it,
# and a digest of the indices so far.
Mark = tuple[int, int, str | None, int]
# A batch's keys, the place of its first sample, and the mark after it.
Drawn = tuple[Any, int, Mark]


class Source:
    exhausted = False
    error: BaseException | None = None  # why it is exhausted early
    no_snapshot_because: str | None = None

    def pull(self) -> Task | None:
        raise NotImplementedError

    def delivered(self, task: Task, notes: Notes | None) -> None:
        raise NotImplementedError

    def position(self) -> dict[str, Any]:
        """The fields of a State that say how far delivery has come."""
        raise NotImplementedError


class EmptySource(Source):
    exhausted = True

    def pull(self) -> None:
        return None


class IndexedSource(Source):
    """Batches that have a number, so that any worker can make any of them."""

    def __init__(self, start: Mark, done: list[list[int]]) -> None:
        self._tail = start
        self._waiting: dict[int, Mark] = {}  # drawn but undelivered, each with the mark before it
        self._done = sorted(span for span in done if span[0] < span[1])  # delivered before the resume

    def _draw(self) -> Drawn | None:
        raise NotImplementedError

    @cached_property
    def _length(self) -> int | None:
        return None

    def pull(self) -> Task | None:
        while not self.exhausted:
            try:
                drawn = self._draw()
            except Exception as error:
                self.error, self.exhausted = error, True
                return None
            if drawn is None:
                return None
            keys, place, after = drawn
            number = self._tail[0]
            wanted = not self._done or number < self._done[0][0]
            # In this order, a signal handler that takes the state never sees the batch as delivered.
            if wanted:
                self._waiting[number] = self._tail
            self._tail = after
            if wanted:
                return Task(number, place, keys)
            self._done = [span for span in self._done if span[1] > number + 1]
        return None

    def delivered(self, task: Task, notes: Notes | None) -> None:
        del self._waiting[task.number]

    def position(self) -> dict[str, Any]:
        tail, waiting = self._tail, dict(self._waiting)
        number, place, snapshot, digest = next(iter(waiting.values()), tail)
        edges = [*waiting, tail[0]]
        ahead = [[low + 1, high] for low, high in pairwise(edges) if low + 1 < high]
        ahead += [[max(low, tail[0]), high] for low, high in self._done if high > tail[0]]
        at_end = self.error is None if self.exhausted else tail[0] == self._length
        return {
            "batches": number,
            "place": place,
            "digest": digest,
            "snapshot": snapshot,
            "ahead": ahead,
            "finished": bool(at_end and not waiting),
        }


class OrderSource(IndexedSource):
    """The loader's own order, which starts anywhere in constant time."""

    def __init__(self, plan: Plan, state: State | None) -> None:
        start = (state.batches, state.place, None, 0) if state else (0, 0, None, 0)
        super().__init__(start, [*(state.ahead if state else ()), [start[0], plan.skip_batches]])
        self._layout = plan.layout()
        self._length = start[0] + self._layout.steps(start[1])
        self._indices = plan.sampler._indices()
        self._batched = plan.job.batched

    def _draw(self) -> Drawn | None:
        number, place, _, _ = self._tail
        step = self._layout.step(place)
        if step is None:
            self.exhausted = True
            return None
        start, stop, place = step
        keys = self._indices.between(start, stop)
        return keys if self._batched else keys[0], start, (number + 1, place, None, 0)


class FeedSource(IndexedSource):
    """The feeder's replies, whose items are the keys of the transforming workers."""

    def __init__(self, state: State | None) -> None:
        super().__init__((state.batches, state.place, state.snapshot, 0) if state else (0, 0, None, 0), [])
        self.start = StreamMark(self._tail[0], self._tail[2], bool(state and state.finished))
        self.inbox: deque[Reply | BaseException | None] = deque()  # None is the end

    def _draw(self) -> Drawn | None:
        if not self.inbox:
            return None
        reply = self.inbox.popleft()
        if not isinstance(reply, Reply):
            self.error, self.exhausted = reply, True
            return None
        number, place, _, _ = self._tail
        notes = reply.notes or Notes()
        self.no_snapshot_because = notes.no_snapshot_because
        if notes.last:
            self._length = number + 1
        return reply, place, (number + 1, place + reply.samples, notes.snapshot, 0)


class StreamSource(Source):
    """Each worker reads its own copy of the stream, so a task says no more than "the next batch"."""

    def __init__(self, workers: int, state: State | None) -> None:
        saved = [StreamMark(*mark) for mark in state.streams] if state and state.under_way else []
        marks = saved or [StreamMark(ended=bool(state and state.finished))] * workers
        self.start = tuple(marks)
        self.turn = state.turn if state and saved else 0
        self._batches = [mark.batches for mark in marks]
        self._snapshots = [mark.snapshot for mark in marks]
        self._ended = [mark.ended for mark in marks]
        self.exhausted = all(self._ended)
        self._next = 0

    def pull(self) -> Task:
        self._next += 1
        return Task(self._next - 1, 0, None)

    def delivered(self, task: Task, notes: Notes | None) -> None:
        worker = task.worker
        if notes is not None:
            self._snapshots[worker], self.no_snapshot_because = notes.snapshot, notes.no_snapshot_because
        self._batches[worker] += 1
        if notes is not None and notes.last:
            self.ended(worker)
        self.turn = (worker + 1) % len(self._batches)

    def ended(self, worker: int) -> None:
        self._ended[worker] = True
        self.exhausted = all(self._ended)

    def position(self) -> dict[str, Any]:
        streams = [list(mark) for mark in zip(self._batches, self._snapshots, self._ended)]
        return {"streams": streams, "turn": self.turn, "finished": self.exhausted}
