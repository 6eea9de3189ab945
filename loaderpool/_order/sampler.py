"""Tasks from any sampler."""

from dataclasses import replace

from loaderpool._errors import warn
from loaderpool._marks import Anchor, Mark, Start
from loaderpool._protocol import Role
from loaderpool._random import KeyedSeeds

from .checkpoint import Checkpoint, Position
from .dealt import DealtOrder, dealt_at, unit_of
from .numbered import FinishedOrder
from .rng_log import get_generators, set_generators
from .sampler_cursor import SamplerCursor
from .sampler_order import SamplerOrder, UndoingOrder
from .shuffle import log_left_out
from .source import EpochOrder, Inputs, LogMaker, Opening, Source, length

_UNREPEATABLE = (
    "The sampler didn't give the indices that it gave before the state was saved, so {}. Its order should depend only "
    "on its epoch and on draws made as it starts; otherwise give it state_dict() and load_state_dict()."
)


class SamplerSource(Source):
    kind = "map"
    role = Role.INDEXED
    has_indices = True

    @staticmethod
    def accepts(inputs: Inputs) -> bool:
        return inputs.sampler is not None

    @property
    def used_up_by_reading(self) -> bool:
        return self.samplers.owner is not None or self.samplers.hides_epoch  # there a late set_epoch goes unseen

    def seeds(self, seed: int, epoch: int) -> KeyedSeeds:
        sharded = self.inputs.shard is not None
        return KeyedSeeds(seed, epoch, self.seed_rank, sharded, by_indices=sharded and not self.is_dealt)

    def size(self) -> int | None:
        return length(self.dataset)

    @property
    def _regroups(self) -> bool:
        return self.inputs.grouper is not None

    def batch_count(self) -> int:
        layout = self.layout(len(self.inputs.sampler), self._regroups)
        if self._regroups or not self.inputs.batched:  # a batch sampler's length may change with every epoch
            layout.check()
        return layout.steps()

    def batches_left(self, saved: Checkpoint) -> int | None:
        size, position = length(self.inputs.sampler), saved.position
        if size is None or position.ahead or not (self.is_dealt or position.dealt):
            return None
        return self.layout(size, self._regroups).steps(dealt_at(position, self._regroups)[1])

    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        return ["size", "batch_size", "drop_last", "world_size", *["sampler_size"] * (saved.identity.rank == self.rank)]

    def accept(self, saved: Checkpoint, make_log: LogMaker) -> Checkpoint:
        if saved.goes_on and self.batches_left(saved) == 0:  # the loop may now go straight to the next epoch
            left = len(self.inputs.sampler) - dealt_at(saved.position, self._regroups)[1]
            log_left_out(0 if self.options.drop_last else left, unit_of(self, self._regroups), self.world_size)
        if saved.identity.rank == self.rank:
            return saved
        position, start = saved.position, saved.position.mark.anchor.start
        copies = bool(position.generators or (start and start.draws)) and self._would_copy(position.mark, make_log)
        if copies:
            warn(
                f"Rank {self.rank} is loading the state of rank {saved.identity.rank}, whose sampler draws at random. "
                "It keeps the position but draws an order of its own. For an exact resume, save a state on each rank."
            )
        mark = _unchecked(position.mark, keep_draws=not copies)
        return replace(saved, position=replace(position, mark=mark, generators={} if copies else position.generators))

    def _would_copy(self, theirs: Mark, make_log: LogMaker) -> bool:
        """Whether another rank's draws would give this one the same samples, or it can't be seen that they don't."""
        samplers = self.samplers
        if samplers.rank is not None or self.inputs.shard is not None:
            return False
        if samplers.only_draws or samplers.owner is not None or samplers.hides_epoch:
            return True
        own = get_generators(samplers.generators)
        try:
            return SamplerCursor(self, make_log).leave_at(theirs)[0]
        finally:
            set_generators(samplers.generators, own)

    def position_before(self, make_log: LogMaker) -> Position:
        anchor = Anchor(SamplerCursor(self, make_log).between_passes())
        return Position(mark=Mark(anchor=anchor), generators=get_generators(self.samplers.generators))

    def leave_at(self, loaded: Checkpoint, make_log: LogMaker) -> int | None:
        samplers, position, is_keyed = self.samplers, loaded.position, loaded.identity.seed is not None
        mark, left = position.mark, None
        # With a seed, a finished epoch is read again just to see that the sampler repeats itself.
        is_unknown = position.finished and (is_keyed or position.next_sampler_epoch is None)
        if mark.anchor.snapshot is not None or samplers.owner is not None or samplers.generators or is_unknown:
            same, left = SamplerCursor(self, make_log).leave_at(mark)
            if position.finished and is_keyed and not (same or samplers.hides_epoch):
                warn(_UNREPEATABLE.format("later epochs may have another order than without the resume"))
        set_generators(samplers.generators, position.generators)
        return left if position.finished and mark.anchor.earlier is not None else None

    def open(self, opening: Opening) -> EpochOrder:
        position, samplers, options = opening.position, self.samplers, self.options
        if position.finished:
            return FinishedOrder(position)
        cursor, mark = SamplerCursor(self, opening.make_log), position.mark
        same = not mark.batches or cursor.seek(mark, goes_on=True)
        if not mark.batches:
            draws = dict(mark.anchor.start.draws) if mark.anchor.start else {}
            start = Start(opening.epoch, opening.sampler_epoch, options.batch_size, options.drop_last, draws)
            previous = opening.previous.left_at() if opening.previous else Mark()
            cursor.start(start, opening.loaded.position.mark if opening.loaded else previous)
        elif not same:
            warn(_UNREPEATABLE.format("the epoch starts anew, and some samples may come twice"))
            cursor.start_over(mark.anchor)
            position = Position()
        carries = samplers.generators or samplers.owner is not None or samplers.epoch is not None
        kind = UndoingOrder if cursor.log.repeatable and carries else SamplerOrder
        is_dealt = self.is_dealt or position.dealt is not None
        done = [] if is_dealt else [*position.ahead, (cursor.mark.batches, self.inputs.skip_batches)]
        order = kind(self, cursor, done)
        order.anew = frozenset({not same} if mark.batches else ())
        return DealtOrder(order, self, position, self._regroups) if is_dealt else order


def _unchecked(mark: Mark, keep_draws: bool) -> Mark:
    """Another rank's digest says nothing."""
    start, earlier = mark.anchor.start, mark.anchor.earlier
    start = start if start is None or keep_draws else start._replace(draws={})
    anchor = mark.anchor._replace(start=start, digest=(0, 0), earlier=earlier and _unchecked(earlier, keep_draws))
    return mark._replace(digest=(0, 0), anchor=anchor)
