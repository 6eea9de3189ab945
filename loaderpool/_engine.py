"""What a loader keeps from one iterator to the next."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loaderpool import _state
from loaderpool._calendar import Calendar
from loaderpool._draws import Sequel
from loaderpool._plan import Plan
from loaderpool._pool import Pool
from loaderpool._progress import Progress, shareable, state_before
from loaderpool._samplers import read_epoch, restore_epoch, tell_epoch
from loaderpool._slabs import Store
from loaderpool._state import State
from loaderpool._stats import Record
from loaderpool._weak import WeakBag


def _restore_epochs(state: State, plan: Plan) -> None:
    reading = read_epoch(plan.chain)
    epoch = state.sampler_epoch if state.next_sampler_epoch is None else state.next_sampler_epoch
    if reading is not None and not reading.own and epoch is not None:
        # After a finished epoch, the user may already have moved the sampler on.
        restore_epoch(plan.chain, max(epoch, reading.epoch) if state.finished else epoch)


class Engine:
    """It refers to no iterator, so that dropping one ends its workers."""

    def __init__(self, calendar: Calendar | None = None) -> None:
        self.calendar = calendar or Calendar()
        self.sequel = Sequel()
        self.store = Store()
        self.pools: WeakBag[Pool] = WeakBag()
        # These two describe the newest iterator.
        self.progress: Progress | None = None
        self.record = Record()
        self.record.ended = self.record.started

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (copy.copy(self.calendar),)

    def state(self, chain: list[Any], make_plan: Callable[[], Plan]) -> State:
        self.calendar.notice(read_epoch(chain))
        turn, progress = self.calendar.peek(), self.progress
        state = turn.loaded or (progress.state() if progress else None)
        if state is not None:
            # A newly named epoch waits while one is under way, and otherwise is what comes next.
            current = turn.loaded is None and state.under_way
            if current or turn.resumed or not turn.named or turn.epoch == state.epoch + state.finished:
                return state
        return state_before(make_plan(), turn, self.sequel)

    def load(self, saved: Any, plan: Plan, any_seed: bool) -> State:
        """Raises before it changes anything."""
        state = _state.parse(saved)
        ours = plan.identity()
        _state.check_fit(state, replace(ours, seed=state.identity.seed) if any_seed else ours, plan.own_order)
        if plan.own_order and not state.finished:
            plan.layout().steps(state.place)
        state = shareable(state, plan)
        sequel = Sequel(state.draws)
        _restore_epochs(state, plan)
        self.sequel = sequel
        self.calendar.load(state)
        if state.dataset_epoch is not None and not state.finished:
            tell_epoch([plan.job.dataset], state.dataset_epoch)
            self.calendar.dataset_epoch = state.dataset_epoch
        self.calendar.overlook(read_epoch(plan.chain))
        return state

    def close(self) -> None:
        for pool in self.pools:
            pool.close()
        self.record.stop()
        self.store.clear()
