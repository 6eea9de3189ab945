"""A sampler's cursor. Its marks carry a digest of all the indices so far."""

from typing import Any

import numpy as np

from loaderpool._compat import framework
from loaderpool._marks import Anchor, Cursor, Mark, Start, digest
from loaderpool._native.indices import IndexReader, Indices, as_indices
from loaderpool._objects import tree
from loaderpool._random import generators

from .numbered import Drawn
from .source import LogMaker, Source

_END = object()
_INERT: tuple[type, ...] = type(iter([])), type(iter(range(0)))  # reading them runs none of the user's code
_BY_OFFSET = Indices, list, tuple, range, np.ndarray


class SamplerCursor(Cursor):
    def __init__(self, source: Source, make_log: LogMaker) -> None:
        super().__init__(source.inputs.sampler, source.samplers.owner)
        self._source, self._inputs, self._samplers, self._make_log = source, source.inputs, source.samplers, make_log
        self.reader: IndexReader | None = None
        self.is_plain = False  # `reader` alone gives the batches, so they may be taken from it directly
        self.end: int | None = None  # the last place, once it has run out

    def start(self, start: Start, previous: Mark) -> None:
        """Begins a pass, with the sampler as `previous` and the program have left it."""
        earlier = previous.with_reads() if self._owner is not None else None
        earlier = earlier if earlier and earlier.anchor.batches else None
        self._open(Anchor(self.between_passes(), start, earlier=earlier, broken_off=previous.broken_off))

    def leave_at(self, mark: Mark) -> tuple[bool, int | None]:
        """Leaves the samplers as a pass does that stops at `mark`. It has a cursor of its own for that.

        Returns whether they gave the same indices, and what they made of their epoch, which is then put back.
        """
        with self._samplers.keeping_epoch(), generators.preserved():
            return SamplerCursor(self._source, self._make_log).seek(mark, goes_on=False), self._samplers.epoch

    def _open(self, anchor: Anchor) -> None:
        assert anchor.start is not None
        self._drop_last = anchor.start.drop_last
        self._first_anchor, self._draws_as_it_goes = anchor._replace(earlier=None), False
        self.reader, self.is_plain, self.end, self.log = None, False, None, self._make_log(anchor.start)
        if not self._samplers.hides_epoch:
            self._samplers.restore(anchor.start.sampler_epoch)
        self._samplers.enter(anchor.start.epoch)
        if anchor.batches:
            self.log.give_way()
        super()._open(anchor)
        if self._inputs.grouper is None:
            self.log.at_iter(self.items)

    def _put_back(self, anchor: Anchor) -> None:
        with self._samplers.keeping_epoch():
            super()._put_back(anchor)

    def _back_to(self, anchor: Anchor) -> None:
        if not anchor.batches:
            self._put_back(anchor)
        self._open(anchor)

    def start_over(self, anchor: Anchor) -> None:
        """Begins the anchor's pass again, with the sampler's state as of the anchor."""
        self._back_to(Anchor(anchor.snapshot, anchor.start, broken_off=True) if anchor.batches else anchor)

    def _go_on_at(self, anchor: Anchor) -> bool:
        return super()._go_on_at(anchor._replace(earlier=None) if anchor.drew else anchor)

    def _repeat(self, mark: Mark) -> bool:
        """A sampler's state may leave out its position or its shuffle. Reading from the start may then still serve."""
        self._back_to(mark.anchor)
        if (same := self._read_up_to(mark)) or not mark.anchor.batches:
            return same
        self.start_over(mark.anchor)
        return self._read_up_to(mark)

    def _read_up_to(self, mark: Mark) -> bool:
        size = (mark.anchor.start and mark.anchor.start.batch_size) or 1
        # By places where we group the indices, since the batches may have grown in mid-epoch.
        while self.mark.batches < mark.batches if self._inputs.grouper is None else self.mark.place < mark.place:
            if self.read(min(size, mark.place - self.mark.place), anchors=False) is None:
                break
        same = not any(mark.digest) or digest.matches(self.mark.digest, mark.digest)
        if mark.ended:
            self.read(size, anchors=False)
        self.resting = False
        return same

    def read(self, count: int = 0, wanted: bool = False, anchors: bool = True) -> Drawn | None:
        """One batch. `wanted` says that states are being taken."""
        if self.end is not None:
            return None
        return self.log.read(self.mark.batches, self.reader is None, lambda: self._read(count, wanted, anchors))

    def _read(self, count: int, wanted: bool, anchors: bool) -> Drawn | None:
        first, head, self.resting = self.reader is None, self.mark, False
        if self.reader is None:
            self.reader = self._start_reading()
        draws = self.stateful and generators.fingerprint()
        indices = self._take_batch(self.reader) if self._inputs.grouper is None else self._group(self.reader, count)
        if indices is _END:
            return None
        if self._inputs.batched:
            # Samples are named by their offsets, which a pandas Series, say, would take for labels.
            names = indices if type(indices) in _BY_OFFSET or framework().is_tensor(indices) else list(indices)
            total = digest.extend(head.digest, indices)
        else:
            names, total = [indices], digest.extend_by_key(head.digest, indices)
        mark = Mark(head.batches + 1, head.place + len(names), total, *head[3:])
        rests = False
        # A batch that drew from a global generator can be read again only with a seed, and only from the start.
        drew = bool(draws) and draws != generators.fingerprint()
        self._draws_as_it_goes |= drew and not first and self.log.repeatable
        self._drew = drew and not first
        if self.stateful and self.end is None and anchors:
            if self._draws_as_it_goes or (drew and self.log.repeatable):
                mark = mark._replace(anchor=self._first_anchor)
            elif not mark.anchor.batches or drew or wanted or self._has_time:
                mark = mark._replace(anchor=self._anchor_at(mark))
            else:
                rests = True
        self.mark, self.resting = mark, rests
        return indices, names, head.place, mark

    def _start_reading(self) -> IndexReader:
        inputs, by_index = self._inputs, self._inputs.grouper is not None or not self._inputs.batched
        size = inputs.options.batch_size or 1
        blocks = framework().index_blocks(inputs.sampler, size) if by_index and inputs.options.shortcuts else None
        lists = framework().index_lists(inputs.sampler) if not inputs.batched and inputs.options.shortcuts else None
        items = blocks or lists or self.items()
        inert = type(items) in _INERT or ((blocks or lists) is not None and not self._samplers.generators)
        self.is_plain = by_index and not self.stateful and (inert or self.log.leaves_reads_alone)
        return IndexReader(items, blocks is not None)

    @property
    def sizer(self) -> Any:
        """torch's batch sampler follows a change of its size in mid-epoch, unless it drops the last batch."""
        options, grouper = self._inputs.options, self._inputs.grouper
        return options if grouper is not None and (self.log.repeatable or options.drop_last) else grouper

    def _group(self, items: IndexReader, count: int) -> Any:
        count = count or self.sizer.batch_size
        if len(indices := items.take(count)) < count:
            self._run_out(short_batch := 0 if self._drop_last else len(indices))
            if not short_batch:
                return _END
        return as_indices(indices) or indices

    def _take_batch(self, items: IndexReader) -> Any:
        """A copy, since the sampler may reuse what it gives."""
        if not (taken := items.take(1)):
            self._run_out()
            return _END
        indices, batched = taken[0], self._inputs.batched
        if type(indices) is list or (batched and not (hasattr(indices, "__len__") and hasattr(indices, "__getitem__"))):
            return (batched and as_indices(indices)) or list(indices)
        return tree.snapshot(indices)

    def _run_out(self, short_batch: int = 0) -> None:
        self.epoch_at_end, self.end = self._samplers.epoch, self.mark.place + short_batch
        self.close()

    def close(self) -> None:
        self.reader, self.is_plain = None if self.reader is None else IndexReader(iter(())), False
        super().close()
