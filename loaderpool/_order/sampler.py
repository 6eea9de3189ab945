"""Tasks from any sampler."""

from dataclasses import replace

from loaderpool._common import Mark, Pass, Role, stateful, warn

from .checkpoint import Checkpoint, Position
from .numbered import FinishedOrder
from .rewinding_order import RewindingOrder
from .rng_log import NOW, RngLog
from .sampler_order import SamplerOrder, read_again, restore_start
from .shuffle import Layout
from .source import EpochOrder, Inputs, LogMaker, Opening, Source, length


class SamplerSource(Source):
    kind = "map"
    role = Role.INDEXED
    has_indices = True

    @staticmethod
    def accepts(inputs: Inputs) -> bool:
        return inputs.sampler is not None

    @property
    def used_up_by_reading(self) -> bool:
        return bool(self.samplers.stateful)

    def size(self) -> int | None:
        return length(self.dataset)

    def batch_count(self) -> int:
        size, options = len(self.inputs.sampler), self.options
        return size if self.inputs.grouper is None else Layout(size, options.batch_size or 1, options.drop_last).steps()

    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        return ["size", "batch_size", "drop_last", "world_size", *["sampler_size"] * (saved.identity.rank == self.rank)]

    def accept(self, saved: Checkpoint) -> Checkpoint:
        if saved.identity.rank == self.rank:
            return saved
        position = saved.position
        if position.draws and not self.samplers.splits_ranks:  # every rank would get the same samples
            warn(
                f"Rank {self.rank} is loading the state of rank {saved.identity.rank}, whose sampler draws at random. "
                "It keeps the position but draws an order of its own. For an exact resume, save a state on each rank."
            )
            position = replace(position, draws={})
        return replace(saved, position=replace(position, mark=position.mark._replace(digest=(0, 0))))

    def position_before(self, log: RngLog) -> Position:
        return Position(mark=Mark(snapshot=Pass(self.inputs.sampler).snapshot_between()), draws=log.now())

    def catch_up(self, loaded: Checkpoint, goes_on: bool, make_log: LogMaker) -> None:
        samplers, position, log = self.samplers, loaded.position, make_log(loaded.epoch, loaded.position.draws)
        if goes_on or not (position.finished or samplers.stateful or log.generators):
            return restore_start(self, position, log)
        if samplers.hides_epoch:  # it can't be set back to that epoch, so its indices will differ
            position = replace(position, mark=position.mark._replace(digest=(0, 0)))
        if position.mark.ended and not (log.repeatable and any(position.mark.digest) and not samplers.stateful):
            with samplers.keeping_epoch():
                stateful.restore(self.inputs.sampler, position.mark.snapshot)
        else:
            past = replace(self.options, batch_size=loaded.identity.batch_size, drop_last=loaded.identity.drop_last)
            source = SamplerSource(replace(self.inputs, options=past)) if past.batch_size else self
            left_at = read_again(source, position, loaded.epoch, loaded.sampler_epoch, log)
            if position.finished and not position.mark.ended and samplers.epoch == loaded.sampler_epoch:
                samplers.restore(left_at)  # it counts its own
        if position.finished:
            with samplers.keeping_epoch():
                log.restore(NOW)

    def open(self, opening: Opening) -> EpochOrder:
        loaded, previous, log = opening.loaded, opening.previous, opening.log
        if opening.position.finished:
            return FinishedOrder(opening.position)
        if not opening.resumed:
            log.broken_off = loaded.position.under_way if loaded else previous is not None and previous.broken_off
        if log.repeatable and (log.generators or self.samplers.stateful or self.samplers.epoch is not None):
            return RewindingOrder(self, opening)
        return SamplerOrder(self, opening.position, log)
