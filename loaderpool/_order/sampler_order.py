"""One epoch of any sampler."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from loaderpool._errors import from_signal_handler
from loaderpool._marks import Anchor, Mark, Snapshot

from .checkpoint import Position
from .numbered import Drawn, NumberedOrder
from .rng_log import get_generators
from .sampler_cursor import SamplerCursor
from .source import Source, length


class SamplerOrder(NumberedOrder):
    """It goes on from where the cursor is. `ahead` has the batches that were delivered before a resume."""

    def __init__(self, source: Source, cursor: SamplerCursor, ahead: list[tuple[int, int]]) -> None:
        super().__init__(cursor.mark, ahead)
        self._source, self._cursor = source, cursor

    @cached_property
    def _length(self) -> int | None:
        return length(self._source.inputs.sampler)

    def _is_last(self, mark: Mark) -> bool:
        options = self._source.options
        if self._cursor.end is not None:
            return mark.place >= self._cursor.end
        if self._length is None or self._source.inputs.grouper is None:
            return mark.batches == self._length
        return 0 <= self._length - mark.place < ((options.drop_last and options.batch_size) or 1)

    def _draw(self, head: Mark) -> Drawn | None:
        drawn = self._read(head)
        self.exhausted = drawn is None
        return drawn

    def _read(self, head: Mark) -> Drawn | None:
        cursor = self._cursor
        cursor.mark = head  # the ledger may have read on by itself
        drawn = cursor.read(wanted=self.saving)
        self._ledger.read_from(cursor.reader if cursor.is_plain else None, cursor.sizer, True)
        return drawn

    def position(self, fresh: bool = False) -> Position:
        position, cursor = super().position(), self._cursor
        mark, own = position.mark, self._source.samplers.generators
        if position.finished and cursor.end is not None:
            mark = mark.to_the_end(cursor.between_passes())
            return replace(position, mark=mark, generators=get_generators(own), next_sampler_epoch=cursor.epoch_at_end)
        if position.finished:
            return replace(position, mark=mark.to_the_end())
        is_unread = cursor.reader is None and not mark.batches
        mark = cursor.freshened(mark) if fresh else mark
        return replace(position, mark=mark, generators=get_generators(own) if is_unread else {})

    def left_at(self) -> Mark:
        head: Mark = self._ledger.head
        return head if self._cursor.end is None else head.to_the_end()

    def _stop(self, ran_out: bool) -> None:
        self.closed = True
        self._cursor.resting &= not self._waiting
        self._ledger.read_from(None)

    def set_aside(self) -> None:
        self._stop(ran_out=False)

    def close(self, ran_out: bool) -> None:
        self._stop(ran_out)
        self._cursor.close()


class UndoingOrder(SamplerOrder):
    """With a seed, the epoch after a break mustn't depend on how far the sampler had been read ahead.

    This is for samplers that carry generators, a state or a count of epochs from one pass to the next.
    """

    def __init__(self, source: Source, cursor: SamplerCursor, ahead: list[tuple[int, int]]) -> None:
        super().__init__(source, cursor, ahead)
        self._own = source.samplers.generators.values()
        self._own_before: dict[int, list[Any]] = {}  # their states before each undelivered read
        self._own_now: list[Any] = []
        self._held: list[Drawn | None] = []
        self._read_ahead = self._interrupted = self._taken_back = False
        self._interrupted_at: Snapshot | None = None
        self._counted: tuple[int | None, int | None] | None = None  # its epoch before and after it ran out

    def _own_states(self) -> list[Any]:
        return [generator.get() for generator in self._own]

    def _draw(self, head: Mark) -> Drawn | None:
        drawn = self._held.pop() if self._held else self._read(head)
        self.exhausted = drawn is None
        if drawn is not None and self._cursor.end is None and self._is_last(drawn[3]):
            # Workers' prefetching would run it to its end, so a loop that breaks at the last batch always does.
            self._held.append(self._read(drawn[3]))
        return drawn

    def _read(self, head: Mark) -> Drawn | None:
        if self._cursor.end is not None:
            return None
        samplers, undelivered = self._source.samplers, next(iter(self._waiting), self._ledger.head.batches)
        while (oldest := next(iter(self._own_before), undelivered)) < undelivered:
            del self._own_before[oldest]
        self._own_before[head.batches], epoch = self._own_states(), samplers.epoch
        try:
            drawn = super()._read(head)
        except BaseException as error:
            if from_signal_handler(error):  # an error of the sampler's own would come again if it were put back
                self._own_now, self._interrupted = self._own_states(), True
                self._interrupted_at = self._cursor.between_passes()
            raise
        self._own_now = self._own_states()
        if self._cursor.end is not None and samplers.epoch != epoch:
            # Its count waits for the loop's end, so that a set_epoch after a break is seen as a change.
            self._counted = epoch, samplers.epoch
            samplers.restore(epoch)
        return drawn

    @property
    def moved_sampler_epoch(self) -> bool:
        return self.closed and self._counted is not None and self._source.samplers.epoch == self._counted[1]

    def _stop(self, ran_out: bool) -> None:
        if not self.closed:
            # An unsized sampler's end is seen without workers only if the loop asks for one batch more.
            saw_end = (
                self._cursor.end is not None and self._length is None and self._ledger.head.batches in self._own_before
            )
            self._read_ahead = bool(self._waiting) or (saw_end and not ran_out) or self._interrupted
            if self._counted and not self._read_ahead and self._source.samplers.epoch == self._counted[0]:
                self._source.samplers.restore(self._counted[1])
            else:
                self._counted = None
        super()._stop(ran_out)

    def left_at(self) -> Mark:
        return next(iter(self._waiting.values()), self._ledger.head) if self._read_ahead else super().left_at()

    def take_back_prefetch(self) -> None:
        """What the user has changed since is left alone."""
        if not self._read_ahead or self._taken_back:
            return
        self._taken_back, delivered, own = True, self.left_at(), self._own_states()
        if (found := self._cursor.between_passes()) is not None and found.text is not None:
            self._take_back_state(delivered, found)
        states = self._own_before.get(delivered.batches, own) if own == self._own_now else own
        for generator, state in zip(self._own, states):
            generator.set(state)

    def _take_back_state(self, delivered: Mark, found: Snapshot) -> None:
        cursor, ran_out = self._cursor, self._cursor.end is not None
        if self._interrupted_at is None or self._interrupted_at.text != found.text:
            # If reading as far again gives the state that was found, nobody else has changed it.
            head = self._ledger.head._replace(anchor=delivered.anchor)
            cursor.leave_at(head.to_the_end() if ran_out else head)
            if (now := cursor.between_passes()) is None or now.text != found.text:
                delivered = Mark(anchor=Anchor(found, broken_off=not ran_out))
        cursor.leave_at(delivered)
