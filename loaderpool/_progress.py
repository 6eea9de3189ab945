"""One epoch's seeds and source: how it opens, afresh or from a state, and its state at any moment."""

import warnings
from dataclasses import replace
from functools import cached_property

from loaderpool import _plain, _random
from loaderpool._calendar import Turn
from loaderpool._draws import NOW, Draws, Sequel, Shadow, own_generators
from loaderpool._native.keys import derive
from loaderpool._order import EpochKeys
from loaderpool._plan import Plan
from loaderpool._protocol import Begin, Kind, StreamMark
from loaderpool._sampler_source import SamplerSource
from loaderpool._samplers import enter_epoch, read_epoch, tell_epoch
from loaderpool._sources import EmptySource, FeedSource, OrderSource, Source, StreamSource
from loaderpool._state import Identity, State
from loaderpool._stateful import Pass


def _draws_from_torch(plan: Plan) -> bool:
    """torch's random samplers have a `generator`, and use the global one if it is None."""
    return plan.seed is None and any(getattr(sampler, "generator", 0) is None for sampler in plan.chain)


def _own_now(plan: Plan) -> dict[str, str]:
    return {f"{NOW}/{name}": _plain.dumps(own.get()) for name, own in own_generators(plan.chain).items()}


def _sampler_epoch(plan: Plan) -> int | None:
    reading = read_epoch(plan.chain)
    return None if reading is None else reading.epoch


def state_before(plan: Plan, turn: Turn, sequel: Sequel) -> State:
    """The state of an epoch that hasn't opened."""
    draws = _own_now(plan) | (sequel.save() if _draws_from_torch(plan) else {})
    return State(plan.identity(), turn.epoch, _sampler_epoch(plan), turn.dataset_epoch, draws=draws)


def shareable(state: State, plan: Plan) -> State:
    """Drops another rank's draws where replaying them would give every rank the same samples."""
    if not state.draws or state.identity.rank == plan.rank or plan.splits_ranks:
        return state
    warnings.warn(
        f"Rank {plan.rank} is loading the state of rank {state.identity.rank}, whose sampler draws at random. It "
        "keeps the position but draws an order of its own. For an exact resume, save a state on each rank.",
        stacklevel=4,
    )
    return replace(state, draws={})


def _warn_if_redrawn(state: State, plan: Plan) -> None:
    """Only a new worker's generators can be seeded as they were when the stream began."""
    read_forward = state.under_way and any(batches and snapshot is None for batches, snapshot, _ in state.streams)
    if read_forward and (not plan.job.num_workers or (plan.persistent and state.epoch)):
        warnings.warn(
            "This stream resumes by being read again, but the global generators aren't as they were. If it shuffles "
            "with them, some items will repeat and others be lost. Set seed, or give it a state_dict().",
            stacklevel=7,
        )


class Progress:
    """`base_seed` is that of workers which are already seeded, else None."""

    def __init__(self, plan: Plan, turn: Turn, base_seed: int | None, sequel: Sequel) -> None:
        self.plan = plan
        self.turn = turn
        self._sequel = sequel
        self._seed = plan.seed if turn.loaded is None else turn.loaded.identity.seed
        if turn.loaded is not None:
            self._catch_up(turn.loaded)
        sequel.review()
        self.keys = self._enter(turn.epoch)
        self._sampler_epoch = _sampler_epoch(plan)
        self._draws = Draws(plan.chain, self.keys is not None, turn.resumed.draws if turn.resumed else {}, sequel)
        if self.keys is not None:
            self.base_seed = self.keys.base_seed()
        elif base_seed is not None or (base_seed := self._inherit_base_seed()) is not None:
            self.base_seed = base_seed
        else:
            self._open_like_torch()
            return
        self.source = self._make_source()

    def serves(self, turn: Turn) -> bool:
        """Whether what was prefetched is still right for an epoch that was named after iter()."""
        tells_dataset = turn.dataset_epoch != self.turn.dataset_epoch and hasattr(self.plan.job.dataset, "set_epoch")
        same_epoch = turn.epoch == self.turn.epoch and _sampler_epoch(self.plan) == self._sampler_epoch
        return same_epoch and turn.loaded is None and not tells_dataset

    def _open_like_torch(self) -> None:
        """torch calls iter(sampler), then draws the workers' seed, and with workers calls iter(sampler) again."""
        plan = self.plan
        assert plan.draw_base_seed is not None
        if plan.job.num_workers:
            if plan.sampler is not None and plan.group is None:
                self._sequel.run(lambda: iter(plan.sampler))
            self.base_seed = self._sequel.run(plan.draw_base_seed)
        self.source = self._make_source()
        if not plan.job.num_workers:
            self.base_seed = self._sequel.run(plan.draw_base_seed)
        if self._sequel.states:  # all ranks may have loaded one state
            self.base_seed = derive(self.base_seed, plan.rank) >> 2 if plan.rank else self.base_seed

    def _inherit_base_seed(self) -> int | None:
        """After a resume there must be no draw that the unbroken run didn't make."""
        state = self.turn.loaded if self.plan.persistent else self.turn.resumed
        if state is None or state.base_seed is None:
            return None
        if self.plan.job.kind is Kind.STREAM and self.turn.resumed:  # its order may depend on the seed
            return state.base_seed
        return derive(state.base_seed, state.epoch, state.batches, self.plan.rank) >> 2

    def _enter(self, epoch: int) -> EpochKeys | None:
        enter_epoch(self.plan.chain, epoch)
        return None if self._seed is None else EpochKeys(self._seed, epoch, self.plan.rank, self.plan.sharded)

    def _catch_up(self, state: State) -> None:
        """Brings a sampler's own generators and state to where they were."""
        if self.turn.epoch < state.epoch:
            warnings.warn(
                f"A state from epoch {state.epoch} was loaded, but set_epoch({self.turn.epoch}) came after it, so "
                f"the loader starts epoch {self.turn.epoch} from its beginning. To resume, set the state's epoch.",
                stacklevel=6,
            )
        own = own_generators(self.plan.chain)
        for name in own:
            if text := state.draws.get(f"{NOW}/{name}"):
                own[name].set(_plain.loads(text))
        if state.spent:
            Pass(self.plan.sampler, state.snapshot)
        elif state.finished and self.plan.sampler is not None and not self.plan.own_order:
            # It goes on into the next epoch from wherever the end of this one leaves it.
            named = _sampler_epoch(self.plan) if self.turn.named else None
            draws = Draws(self.plan.chain, self._seed is not None, state.draws, Shadow())
            with _random.preserved():
                seeder = self._seeder(self._enter(state.epoch))
                SamplerSource(self.plan, state, draws, seeder, after_load=False).pull()
            if named is not None:
                tell_epoch(self.plan.chain, named)

    def _seeder(self, keys: EpochKeys | None) -> _random.Seeder | None:
        return None if keys is None else _random.Seeder(keys.sampler(self.plan.splits_ranks))

    def _make_source(self) -> Source:
        plan, state = self.plan, self.turn.resumed
        if plan.job.kind is Kind.STREAM:
            if state is not None and self.keys is None:
                _warn_if_redrawn(state, plan)
            return StreamSource(plan.job.makers, state)
        if plan.job.kind is Kind.FEED:
            return FeedSource(state)
        if state is not None and state.finished:
            return EmptySource()
        if plan.own_order:
            return OrderSource(plan, state)
        return SamplerSource(plan, state, self._draws, self._seeder(self.keys), self.turn.loaded is not None)

    def begins(self) -> list[Begin]:
        """One for each worker, and last for any feeder."""
        marks = [StreamMark()] * self.plan.job.makers
        if isinstance(self.source, StreamSource):
            marks = list(self.source.start)
        elif isinstance(self.source, FeedSource):
            marks.append(self.source.start)
        return [
            Begin(self.keys, self.base_seed, self.plan.max_skips > 0, self.turn.dataset_epoch, mark) for mark in marks
        ]

    @cached_property
    def _identity(self) -> Identity:
        return replace(self.plan.identity(), seed=self._seed)

    def state(self) -> State:
        if self.turn.resumed and self.turn.resumed.finished:
            return self.turn.resumed
        position, draws = self.source.position(), self._draws.record
        if _draws_from_torch(self.plan) or any(key.endswith("/torch") for key in draws):
            draws = {**draws, **self._sequel.save()}
        if position.get("spent"):
            draws = {key: text for key, text in draws.items() if key.startswith(NOW)}
        if isinstance(self.source, SamplerSource) and (self.source.unread or position.get("spent")):
            draws = {**draws, **_own_now(self.plan)}
        if reason := self.source.no_snapshot_because:
            warnings.warn(f"{reason}. A resume will have to read it again from the start.", stacklevel=4)
        base_seed = None if self.keys else self.base_seed
        return State(
            self._identity,
            self.turn.epoch,
            self._sampler_epoch,
            self.turn.dataset_epoch,
            base_seed=base_seed,
            draws=draws,
            **position,
        )
