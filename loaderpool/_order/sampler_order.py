"""One epoch of any sampler. It resumes from the latest snapshot if there is one, and is read forward from there."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loaderpool._common import Mark, Pass, framework, generators, stateful, tree, warn
from loaderpool._native.indices import IndexReader, Indices, as_indices

from . import digest
from .checkpoint import Position
from .numbered import Drawn, NumberedOrder
from .rng_log import NOW, RngLog
from .source import Source, length

_END = object()
_INERT: tuple[type, ...] = type(iter([])), type(iter(range(0)))  # reading them runs none of the user's code
_BY_OFFSET = Indices, list, tuple, range, np.ndarray
_UNREPEATABLE = (
    "The sampler didn't give the indices that it gave before the state was saved, so {}. Its order should depend only "
    "on its epoch and on draws made as it starts; otherwise give it state_dict() and load_state_dict()."
)


class SamplerOrder(NumberedOrder):
    """The samplers must have been through `restore_start`."""

    def __init__(self, source: Source, position: Position, log: RngLog) -> None:
        self._source, self._inputs, self._log = source, source.inputs, log
        start = position.mark.at_snapshot() if position.mark.snapshot and not position.mark.ended else Mark()
        if start.batches:
            log.forget_own()
        self._pass = Pass(self._inputs.sampler, start.snapshot if start.batches else None)
        self._start = start if start.snapshot else Mark(snapshot=self._pass.snapshot_between(log.broken_off))
        super().__init__(self._start, [*position.ahead, (position.mark.batches, self._inputs.skip_batches)])
        self._items: IndexReader | None = None
        self._ended = self._draws_as_it_goes = False
        self._next_sampler_epoch: int | None = None
        self._last_place = 0
        if self._inputs.grouper is None:
            log.at_iter(self._pass.items)
        self._read_forward(position)

    def _read_forward(self, position: Position) -> None:
        goal, size = position.mark, self._inputs.options.batch_size or 1
        # By places where we group the indices, since the batches may have grown in mid-epoch.
        while self._head.batches < goal.batches if self._inputs.grouper is None else self._head.place < goal.place:
            if (drawn := self._read(min(size, goal.place - self._head.place))) is None:
                break
            self._head = drawn[3]
        if any(goal.digest) and not digest.matches(self._head.digest, goal.digest):
            if not position.finished:
                warn(_UNREPEATABLE.format("in this epoch some samples may repeat and others be lost"))
            elif self._log.repeatable:
                warn(_UNREPEATABLE.format("later epochs may have another order than without the resume"))
        self._head = self._head._replace(batches=goal.batches)

    @property
    def broken_off(self) -> bool:
        """Whether the sampler is left in the middle of a pass."""
        return self._log.broken_off or self._head.batches > 0 if self._items is None else not self._ended

    @cached_property
    def _length(self) -> int | None:
        return length(self._inputs.sampler)

    def _is_last(self, mark: Mark) -> bool:
        options = self._inputs.options
        if self._ended:
            return mark.place >= self._last_place
        if self._length is None or self._inputs.grouper is None:
            return mark.batches == self._length
        return 0 <= self._length - mark.place < ((options.drop_last and options.batch_size) or 1)

    def _draw(self) -> Drawn | None:
        drawn = self._read()
        self.exhausted = drawn is None
        return drawn

    def _read(self, count: int = 0) -> Drawn | None:
        if self._ended:
            return None
        return self._log.read(self._head.batches, self._items is None, lambda: self._read_batch(count))

    def _read_batch(self, count: int) -> Drawn | None:
        first, head, self._pass.resting_at = self._items is None, self._head, None
        if self._items is None:
            self._items = self._start_reading()
        draws = self._pass.stateful and generators.fingerprint()
        indices = self._take(self._items) if self._inputs.grouper is None else self._group(self._items, count)
        if indices is _END:
            return None
        if self._inputs.batched:
            # Samples are named by their offsets, which a pandas Series, say, would take for labels.
            names = indices if type(indices) in _BY_OFFSET or framework().is_tensor(indices) else list(indices)
            total = digest.extend(head.digest, indices)
        else:
            names, total = [indices], digest.extend_by_key(head.digest, indices)
        mark = Mark(head.batches + 1, head.place + len(names), total, *head[3:])
        if self._pass.stateful and not self._ended:
            mark = self._with_snapshot(mark, first, bool(draws) and draws != generators.fingerprint())
        return indices, names, head.place, mark

    def _start_reading(self) -> IndexReader:
        inputs, by_index = self._inputs, self._inputs.grouper is not None or not self._inputs.batched
        blocks = framework().index_blocks(inputs.sampler) if by_index and inputs.options.shortcuts else None
        lists = framework().index_lists(inputs.sampler) if not inputs.batched and inputs.options.shortcuts else None
        items = blocks or lists or self._pass.items()
        reader = IndexReader(items, blocks is not None)
        inert = type(items) in _INERT or ((blocks or lists) is not None and not self._log.generators)
        if by_index and not self._pass.stateful and (inert or self._log.leaves_reads_alone):
            self._draw_quickly(reader, self._sizer, True)
        return reader

    @property
    def _sizer(self) -> Any:
        """torch's batch sampler follows a change of its size in mid-epoch, unless it drops the last batch."""
        options, grouper = self._inputs.options, self._inputs.grouper
        return options if grouper is not None and (self._log.repeatable or options.drop_last) else grouper

    def _group(self, items: IndexReader, count: int) -> Any:
        count = count or self._sizer.batch_size
        if len(indices := items.take(count)) < count:
            self._end(short_batch := 0 if self._inputs.options.drop_last else len(indices))
            if not short_batch:
                return _END
        return as_indices(indices) or indices

    def _take(self, items: IndexReader) -> Any:
        """A copy, since the sampler may reuse what it gives."""
        if not (taken := items.take(1)):
            self._end()
            return _END
        indices, batched = taken[0], self._inputs.batched
        if type(indices) is list or (batched and not (hasattr(indices, "__len__") and hasattr(indices, "__getitem__"))):
            return (batched and as_indices(indices)) or list(indices)
        return tree.snapshot(indices)

    def _with_snapshot(self, mark: Mark, first: bool, drew: bool) -> Mark:
        """A batch that drew from a global generator can be read again only in keyed mode, and only from the start."""
        self._draws_as_it_goes |= drew and not first and self._log.repeatable
        if self._draws_as_it_goes or (drew and self._log.repeatable):
            return mark._replace(snapshot=self._start.snapshot, snapshot_at=self._start.snapshot_at)
        if not mark.snapshot_at[0] or drew or self.saving or self._pass.snapshot_is_cheap:
            return mark.with_snapshot(self._pass.snapshot())
        self._pass.resting_at = mark.batches
        return mark

    def _end(self, short_batch: int = 0) -> None:
        self._last_place = self._head.place + short_batch
        self._ended, self._next_sampler_epoch = True, self._source.samplers.epoch
        self._let_go()

    def _let_go(self) -> None:
        self._items = None if self._items is None else IndexReader(iter(()))
        self._draw_quickly(None, None, False)
        self._pass.close()

    def position(self) -> Position:
        position = super().position()
        mark, draws = position.mark, self._log.saved()
        if position.finished and self._ended:
            mark = mark.with_snapshot(self._pass.snapshot_between())._replace(ended=True)
            # In keyed mode, a sampler without a state is checked by reading it again.
            draws = (draws if self._log.repeatable and not self._source.samplers.stateful else {}) | self._log.now()
            return replace(position, mark=mark, draws=draws, next_sampler_epoch=self._next_sampler_epoch)
        if self._pass.resting_at == mark.batches:
            mark = mark.with_snapshot(self._pass.snapshot())
        return replace(position, mark=mark, draws=draws | self._log.now() if self._items is None else draws)

    def close(self, ran_out: bool) -> None:
        self.closed = True
        if self._waiting:
            self._pass.resting_at = None
        self._let_go()

    def abandon(self, finished: bool) -> None:
        """Leaves the sampler as an epoch does that stops here."""
        unread = self._items is None and self._head.batches > 0
        if finished:
            self._read()
        self._pass.resting_at = None
        self._let_go()
        if unread and not finished:  # only a read uses up what was loaded
            stateful.restore(self._inputs.sampler, self._pass.snapshot_between(broken_off=True))


def restore_start(source: Source, position: Position, log: RngLog) -> None:
    """Whatever the position says of the samplers before their pass began."""
    with source.samplers.keeping_epoch():
        if not position.mark.ended and not position.mark.snapshot_at[0]:
            stateful.restore(source.inputs.sampler, position.mark.snapshot)
        if not position.finished:
            log.restore(NOW)


def read_again(source: Source, position: Position, epoch: int, sampler_epoch: int | None, log: RngLog) -> int | None:
    """Leaves the samplers as that epoch did if it stopped at `position`. Returns what they made of their epoch."""
    samplers = source.samplers
    with samplers.keeping_epoch(), generators.preserved():
        samplers.restore(None if samplers.hides_epoch else sampler_epoch)
        samplers.enter(epoch)
        restore_start(source, position, log)
        SamplerOrder(source, position, log).abandon(position.finished)
        return samplers.epoch
