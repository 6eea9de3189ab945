"""The states in tests/fixtures/shards_v3.json. Run as a program, it prints such a file."""

import itertools
import json
from pathlib import Path

import kinds
import pytest
from support import flat

from loaderpool import Feed, Loader, Mix

DATA = {
    "mix": lambda: {"dataset": Mix([range(9), Mix([range(20, 25)], [1], 3)], {0: [0.7, 0.3], 13: [1, 2]}, 12, seed=1)},
    "sampler": lambda: {"dataset": range(100), "sampler": kinds.Reshuffles()},
    "feed": lambda: {"dataset": Feed(kinds.StartsOver, int)},
}


def make(name, rank, count):
    return Loader(**DATA[name](), batch_size=3, seed=3, shard=(rank, count))


def after_loading(name, state):
    loaders = [make(name, rank, 3) for rank in range(3)]
    return [loader.load_state_dict(state) or [flat(loader), flat(loader)] for loader in loaders]


def stored(name):
    (loader := make(name, 1, 2)).set_epoch(1)
    list(itertools.islice(loader, 1))
    return {"state": (state := loader.state_dict()), "rest": after_loading(name, state)}


@pytest.mark.parametrize("name", DATA)
def test_a_stored_state_goes_on_with_other_ranks(name):
    saved = json.loads((Path(__file__).parents[1] / "fixtures/shards_v3.json").read_text())[name]
    assert after_loading(name, saved["state"]) == saved["rest"]


if __name__ == "__main__":
    print(json.dumps({name: stored(name) for name in DATA}, indent=1))
