"""New numbers in each worker and epoch, from the generators that a map-style dataset owns.

A generator is reseeded only after the first sample that moves it, so that a table which that sample draws is the same
everywhere. Its new seed follows from its state, so that generators which were seeded alike stay alike.
"""

from collections.abc import Callable

from loaderpool._common import OwnedGenerators, digest_of_state
from loaderpool._native.board import Lane
from loaderpool._native.keys import derive
from loaderpool._native.tripwire import Tripwire


def reseed_once_moved(owned: OwnedGenerators, lane: Lane, key: Callable[[], int]) -> None:
    waiting = [(each, each.get()) for each in owned.by_place.values()]

    def reseed(changed: list[int]) -> None:
        # Two may be one generator, so all states are read before any is set.
        states = {number: waiting[number][0].get() for number in changed}
        for number in reversed(changed):
            if states[number] != waiting[number][1]:
                waiting.pop(number)[0].seed(derive(key(), digest_of_state(states[number])))
        lane.tripwire = Tripwire([each.memory for each, _ in waiting], reseed) if waiting else None

    reseed([])
