"""In keyed mode, the epoch after a break mustn't depend on how far the sampler had been read ahead."""

from typing import Any

from loaderpool._common import Mark, Pass, Snapshot, errors, stateful

from .checkpoint import Position
from .numbered import Drawn
from .sampler_chain import SamplerEpoch
from .sampler_order import SamplerOrder, read_again
from .source import Opening, Source


class RewindingOrder(SamplerOrder):
    """For samplers that carry generators, a state or a count of epochs from one pass to the next."""

    def __init__(self, source: Source, opening: Opening) -> None:
        self._epoch, self._sampler_epoch, self._make_log = opening.epoch, source.samplers.epoch, opening.make_log
        self._own_before: dict[int, list[Any]] = {}  # the samplers' generators before each undelivered read
        self._own_now: list[Any] = []
        self._held: list[Drawn | None] = []
        self._read_ahead = False
        self._interrupted_at: list[str | None] | None = None  # the samplers' states, if a read was interrupted
        self._counted: SamplerEpoch | None = None
        super().__init__(source, opening.position, opening.log)

    def _own_states(self) -> list[Any]:
        return [generator.get() for generator in self._log.generators.values()]

    def _snapshots(self) -> list[Snapshot | None]:
        return [Pass(sampler).snapshot_between(not self._ended) for sampler in self._source.samplers.stateful]

    def _set_own_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._log.generators.values(), states):
            generator.set(state)

    def _draw(self) -> Drawn | None:
        drawn = self._held.pop() if self._held else self._read_and_remember()
        self.exhausted = drawn is None
        if drawn is not None and not self._ended and self._is_last(drawn[3]):
            # Workers' prefetching would run it to its end, so a loop that breaks at the last batch always does.
            head, self._head = self._head, drawn[3]
            try:
                self._held.append(self._read_and_remember())
            finally:
                self._head = head
        return drawn

    def _read_and_remember(self) -> Drawn | None:
        if self._ended:
            return None
        samplers, undelivered = self._source.samplers, next(iter(self._waiting), self._head.batches)
        while (oldest := next(iter(self._own_before), undelivered)) < undelivered:
            del self._own_before[oldest]
        self._own_before[self._head.batches], epoch = self._own_states(), samplers.epoch
        try:
            drawn = self._read()
        except BaseException as error:
            if errors.from_signal_handler(error):  # an error of the sampler's own would come again if it were put back
                self._own_now, self._interrupted_at = self._own_states(), _texts(self._snapshots())
            raise
        self._own_now = self._own_states()
        if self._ended and samplers.epoch != epoch:  # it counts its own
            samplers.stamp()
            self._counted = samplers.read()
        return drawn

    @property
    def moved_sampler_epoch(self) -> bool:
        now = self._counted and self._source.samplers.read()
        return now is not None and self._counted is not None and now.same_as(self._counted)

    def close(self, ran_out: bool) -> None:
        if not self.closed:
            # An unsized sampler's end is seen without workers only if the loop asks for one batch more.
            saw_end_early = (
                self._ended and not ran_out and self._length is None and self._head.batches in self._own_before
            )
            self._read_ahead = bool(self._waiting) or saw_end_early or self._interrupted_at is not None
        super().close(ran_out)

    def take_back_prefetch(self) -> None:
        """What the user has changed since is left alone."""
        if not self._read_ahead:
            return
        self._read_ahead, samplers = False, self._source.samplers
        delivered = next(iter(self._waiting.values()), self._head)
        if self.moved_sampler_epoch:
            samplers.restore(self._sampler_epoch)
        own = self._own_states()
        if samplers.stateful:
            self._take_back_states(delivered)
        self._set_own_states(self._own_before.get(delivered.batches, own) if own == self._own_now else own)
        self._ended = False

    def _take_back_states(self, delivered: Mark) -> None:
        samplers = self._source.samplers

        def read_to(mark: Mark, finished: bool = False) -> None:
            position = Position(finished, mark._replace(digest=(0, 0)))
            log = self._make_log(self._epoch, self._log.saved())
            read_again(self._source, position, self._epoch, self._sampler_epoch, log)

        found = self._snapshots()
        if None in _texts(found):
            return
        if _texts(found) == self._interrupted_at:
            return read_to(delivered)
        # If reading as far again gives the states that were found, nobody else has changed them.
        read_to(self._head._replace(snapshot=delivered.snapshot, snapshot_at=delivered.snapshot_at), self._ended)
        if _texts(self._snapshots()) == _texts(found):
            return read_to(delivered)
        with samplers.keeping_epoch():
            for sampler, snapshot in zip(samplers.stateful, found):
                stateful.restore(sampler, snapshot)


def _texts(snapshots: list[Snapshot | None]) -> list[str | None]:
    return [None if snapshot is None else snapshot.text for snapshot in snapshots]
