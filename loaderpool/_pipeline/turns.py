"""A generator's *turn*: how often new workers have been given it unchanged. It is one that a dataset owns.

Without workers it would have run on, so each turn needs new draws, whichever loader starts the workers. The loader's
seed can't provide them: two loaders whose generators were seeded alike, as for images and their masks, have to agree.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

from loaderpool._random import OwnedGenerators, digest_of_state

_MOST_GENERATORS, _MOST_SEEDS = 1024, 16


class _Record(NamedTuple):
    generator: Any  # NumPy's allow no weak reference, and its address has to stay taken
    state: int
    turns: dict[int, int]  # by the workers' seed, so that a pass which is run again gets the same draws


_records: OrderedDict[int, _Record] = OrderedDict()


def take_turns(owned: OwnedGenerators, seed: int, epoch: int) -> dict[str, int]:
    return {
        place: _take_turn(owned.values[place], digest_of_state(state), seed, epoch)
        for place, state in owned.states().items()
    }


def _take_turn(generator: Any, state: int, seed: int, epoch: int) -> int:
    record = _records.pop(id(generator), None)
    if record is None or record.state != state:
        record = _Record(generator, state, {seed: 0 if record else epoch})  # a resumed run has had earlier turns
    turn = record.turns.setdefault(seed, max(record.turns.values()) + 1)
    if len(record.turns) > _MOST_SEEDS:
        del record.turns[next(iter(record.turns))]
    _records[id(generator)] = record
    if len(_records) > _MOST_GENERATORS:
        _records.popitem(last=False)
    return turn
