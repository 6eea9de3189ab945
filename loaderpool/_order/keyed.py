"""The loader's own order, which starts anywhere in constant time."""

from collections.abc import Iterator
from typing import Any

from loaderpool._marks import Mark
from loaderpool._native.indices import IndexReader, Indices
from loaderpool._protocol import Role, Task
from loaderpool._random import KeyedSeeds

from .checkpoint import Checkpoint
from .numbered import Drawn, FinishedOrder, NumberedOrder
from .shuffle import KeyedSampler, Layout, log_left_out
from .source import EpochOrder, Inputs, LogMaker, Opening, Source, length


class KeyedSource(Source):
    kind = "map"
    role = Role.INDEXED
    has_indices = True
    used_up_by_reading = False
    computes_shard = computes_ahead = True

    @staticmethod
    def accepts(inputs: Inputs) -> bool:
        return isinstance(inputs.sampler, KeyedSampler) and (inputs.grouper is not None or not inputs.batched)

    def seeds(self, seed: int, epoch: int) -> KeyedSeeds:
        sharded = self.inputs.shard is not None
        return KeyedSeeds(seed, epoch, self.rank, sharded, ranks_overlap=not sharded and self.world_size > 1)

    def size(self) -> int | None:
        return length(self.dataset)

    def _layout(self, resumed: Checkpoint | None = None) -> Layout:
        size = len(self.inputs.sampler)
        if resumed is not None and resumed.identity.grown_to is not None:
            size = resumed.identity.size or 0
        return Layout(size, self.options.batch_size or 1, self.options.drop_last, *self.inputs.shard or (0, 1))

    def batch_count(self) -> int:
        (layout := self._layout()).check()
        return layout.steps()

    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        # A position is a place, which any batch size can go on from. What was delivered ahead of it is in batches.
        sizes = ["size"] * (saved.identity.grown_to != self.size())
        return sizes + ["batch_size", "drop_last"] * bool(saved.position.ahead)

    def accept(self, saved: Checkpoint, make_log: LogMaker) -> Checkpoint:
        if saved.goes_on:
            log_left_out(self._layout(saved).left_out(saved.position.mark.place), "samples", self.world_size)
        return saved

    def batches_left(self, saved: Checkpoint) -> int | None:
        return None if saved.position.ahead else self._layout(saved).steps(saved.position.mark.place)

    def task_at(self, epoch: int, number: int, start: Mark) -> Task:
        layout = self._layout()
        if number < start.batches:
            if layout.place_after(start.batches) != start.place:
                raise ValueError(f"Batch {number} came before a resume under another batch size or number of ranks.")
            start = Mark()
        if (step := layout.step(layout.place_after(number - start.batches, start.place))) is None:
            raise ValueError(f"Epoch {epoch} has only {start.batches + layout.steps(start.place)} batches.")
        task = Task(number)
        task.place, task.indices = step[0], self.inputs.sampler._indices(layout.size, epoch).between(*step[:2])
        return task

    def open(self, opening: Opening) -> EpochOrder:
        if opening.position.finished:
            return FinishedOrder(opening.position)
        layout = self._layout(opening.resumed)
        if layout.world > 1 and not opening.position.under_way:
            layout.check()
        return _KeyedOrder(self.inputs, layout, opening)


def _blocks(indices: Any, place: int, layout: Layout) -> Iterator[Indices]:
    """The whole batches from `place` on, several at a time if they are small."""
    size = layout.batch_size
    end, step = layout.size - (layout.size - place) % size, size * max(1, 512 // size)
    return (indices.between(start, min(start + step, end)) for start in range(place, end, step))


class _KeyedOrder(NumberedOrder):
    def __init__(self, inputs: Inputs, layout: Layout, opening: Opening) -> None:
        start = Mark(*opening.position.mark[:2])
        super().__init__(start, [*opening.position.ahead, (start.batches, inputs.skip_batches)])
        self._layout = layout
        self._length = start.batches + layout.steps(start.place)
        self._indices = inputs.sampler._indices(layout.size, opening.epoch)
        if layout.world == 1:
            self._ledger.read_from(IndexReader(_blocks(self._indices, start.place, layout), True), layout)

    def _is_last(self, mark: Mark) -> bool:
        return mark.batches == self._length

    def _draw(self, head: Mark) -> Drawn | None:
        step = self._layout.step(head.place)
        if step is None:
            self.exhausted = True
            return None
        start, stop, place = step
        indices = self._indices.between(start, stop)
        return indices, indices, start, Mark(head.batches + 1, place)
