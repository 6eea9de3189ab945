"""Dividing a sampler's or a Feed's order among ranks.

Every rank reads the whole order, in the batches that a single rank would get, and keeps its own part of each step. So
neither the order nor its marks depend on the number of ranks, and any number can go on from any step.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from loaderpool._marks import Mark
from loaderpool._native.indices import as_indices
from loaderpool._protocol import Reply, Task

from .checkpoint import Position
from .numbered import Drawn, NumberedOrder
from .shuffle import log_left_out
from .source import Source


@dataclass
class _Held:
    """A batch of the whole order, and the places that it covers."""

    number: int
    start: int
    stop: int
    task: Task | None  # until a step has been made of it

    def part(self, start: int, stop: int) -> list[Any]:
        assert self.task is not None
        if isinstance(self.task.indices, Reply):
            self.task.indices = self.task.indices.open()
        return list(self.task.indices)[max(start - self.start, 0) : stop - self.start]


def unit_of(source: Source, regroups: bool) -> str:
    return "batches" if source.inputs.batched and not regroups else "samples"


def dealt_at(position: Position, regroups: bool) -> tuple[int, int]:
    return position.dealt or (position.mark.batches, position.mark.place if regroups else position.mark.batches)


class DealtOrder(NumberedOrder):
    """`whole` goes on from the mark of `position`. Its batches count as delivered once all ranks have had them."""

    def __init__(self, whole: NumberedOrder, source: Source, position: Position, regroups: bool) -> None:
        super().__init__(Mark(*dealt_at(position, regroups)), position.ahead)
        self._whole, self._regroups, self.anew = whole, regroups, whole.anew
        self._held: deque[_Held] = deque()
        self._has_logged = False
        self._what = unit_of(source, regroups)
        # Its size is the places that have been read.
        self._layout = source.layout(position.mark.place if regroups else position.mark.batches, regroups)
        self._step = self._layout.batch_size * self._layout.world

    def _read_ahead(self, place: int) -> bool:
        """Two steps, since the last two are evened out. False if the rest is yet to come."""
        whole, size = self._whole, self._layout.size
        whole.saving = self.saving
        try:
            while size < place + 2 * self._step and (task := whole.pull()) is not None:
                start, size = size, size + (len(task.names or ()) if self._regroups else 1)
                self._held.append(_Held(task.number, start, size, task))
        finally:
            self._layout = replace(self._layout, size=size)
        return whole.exhausted or size >= place + 2 * self._step

    def _draw(self, head: Mark) -> Drawn | None:
        delivered = self._settle()
        while self._held and self._held[0].stop <= delivered:
            self._held.popleft()
        if not self._read_ahead(head.place):
            return None
        error, layout = self._whole.error, self._layout
        step = replace(layout, drop_last=layout.drop_last or error is not None).step(head.place)
        # With the last step, since the loop may never ask for more.
        if not self._has_logged and self._is_last(after := head._replace(place=step[2] if step else head.place)):
            self._has_logged = True
            log_left_out(layout.left_out(after.place), self._what, layout.world)
        if step is None:
            self.error, self.exhausted = error, True
            return None
        start, stop, place = step
        indices, names, first = self._batch(start, stop)
        for held in self._held:
            held.task = held.task if held.stop > place else None  # a Feed's items hold shared memory
        return indices, names, first, Mark(head.batches + 1, place)

    def _batch(self, start: int, stop: int) -> tuple[Any, Any, int]:
        parts = [held for held in self._held if held.start < stop and start < held.stop]
        task = parts[0].task
        assert task is not None
        if (parts[0].start, parts[0].stop) == (start, stop):
            return task.indices, task.names, task.place
        items = [item for held in parts for item in held.part(start, stop)]
        if isinstance(task.names, range):
            return items, range(start, stop), start
        indices = as_indices(items) or items
        return indices, indices, start

    def _is_last(self, mark: Mark) -> bool:
        return self._whole.exhausted and self._whole.error is None and self._layout.step(mark.place) is None

    def _settle(self) -> int:
        """Tells the whole order what has been delivered. Returns the place that it has come to."""
        position = super().position()
        place = self._layout.size if position.finished else position.mark.place
        for held in list(self._held):
            if held.stop <= place:
                self._whole._waiting.pop(held.number, None)
        return place

    def position(self, fresh: bool = False) -> Position:
        self._settle()
        own, whole = super().position(), self._whole.position(fresh)
        return replace(whole, ahead=own.ahead, dealt=own.mark[:2])

    # The rest is the whole order's business.

    def left_at(self) -> Mark:
        return self._whole.left_at()

    @property
    def moved_sampler_epoch(self) -> bool:
        return self._whole.moved_sampler_epoch

    def mark_for(self, worker: int) -> Mark:
        return self._whole.mark_for(worker)

    def connect(self, submit: Callable[[int, Task], None]) -> None:
        self._whole.connect(submit)

    def receive(self, reply: Reply) -> None:
        self._whole.receive(reply)

    def take_back_prefetch(self) -> None:
        self._whole.take_back_prefetch()

    def set_aside(self) -> None:
        self._settle()
        self.closed = True
        self._whole.set_aside()

    def close(self, ran_out: bool) -> None:
        self._settle()
        self.closed = True
        for held in self._held:
            held.task = None
        self._whole.close(ran_out)
