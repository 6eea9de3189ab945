"""New numbers in each worker and epoch, from the generators that a map-style dataset owns.

A generator is reseeded only after the first sample that moves it, so that a table which that sample draws is the same
everywhere. Its new seed follows from its state, so that generators which were seeded alike stay alike.

Left alone are a generator that `worker_init_fn` touched or a worker made; a single worker's in its first pass, or in
all if it is persistent; and a stream's, since its workers often have to agree on a shuffle.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from loaderpool._compat import Generator
from loaderpool._native.board import Lane
from loaderpool._native.keys import derive
from loaderpool._native.tripwire import Tripwire
from loaderpool._protocol import RngHandoff
from loaderpool._random import OwnedGenerators, digest_of_state


class Reseeder:
    """`key` gets a generator's turn, if the training process has seen it, and may answer None to leave it alone."""

    def __init__(self, roots: dict[str, Any], lane: Lane, key: Callable[[int | None], int | None]) -> None:
        self._roots, self._lane, self._key = roots, lane, key
        self.turns: dict[str, int] = {}
        self._waiting: dict[str, tuple[Generator, Any]] = {}
        self._values: dict[str, Any] = {}

    @contextmanager
    def around_worker_init(self, may_be_touched: bool, may_have_any: bool) -> Iterator[None]:
        owned = OwnedGenerators(self._roots if may_have_any else {})
        with owned.forgetting_those_touched() if may_be_touched else nullcontext():
            yield
        self._watch(owned, owned.by_place)

    @contextmanager
    def around_set_epoch(self) -> Iterator[None]:
        """`set_epoch` seeds a generator alike in every worker, so one that it touches has to be reseeded again."""
        earlier = OwnedGenerators(self._roots)
        states = earlier.states()
        yield
        owned = OwnedGenerators(self._roots)
        touched = {
            place
            for place, state in owned.states().items()
            if owned.values[place] is not earlier.values.get(place) or state != states[place]
        }
        self._watch(owned, self._still_waiting(owned) | touched)

    def unmoved(self) -> dict[str, int | None]:
        return {place: self.turns.get(place) for place in self._still_waiting(OwnedGenerators(self._roots))}

    def load_rng(self, handoff: RngHandoff) -> None:
        """Call this after the generators' states have been restored."""
        owned = OwnedGenerators(self._roots)
        self.turns = {place: turn for place, turn in handoff.unmoved.items() if turn is not None}
        self._watch(owned, (self._still_waiting(owned) - handoff.owned_states.keys()) | handoff.unmoved.keys())

    def _still_waiting(self, owned: OwnedGenerators) -> set[str]:
        """The generators that await a new seed, except those that the worker has replaced."""
        return {place for place in self._waiting if owned.values.get(place) is self._values[place]}

    def _watch(self, owned: OwnedGenerators, places: Container[str]) -> None:
        self._waiting = {place: (each, each.get()) for place, each in owned.by_place.items() if place in places}
        self._values = owned.values
        self._reseed([])

    def _reseed(self, changed: list[int]) -> None:
        places = list(self._waiting)
        # Two may be one generator, so all states are read before any is set.
        states = {places[number]: self._waiting[places[number]][0].get() for number in changed}
        for place, state in states.items():
            if state != self._waiting[place][1]:
                generator, _ = self._waiting.pop(place)
                if (key := self._key(self.turns.get(place))) is not None:
                    generator.seed(derive(key, digest_of_state(state)))
        memories = [each.memory for each, _ in self._waiting.values()]
        self._lane.tripwire = Tripwire(memories, self._reseed) if memories else None
