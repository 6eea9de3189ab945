"""A stream's large state isn't taken for every batch that draws, and its first save is exact all the same."""

import itertools
import json
import mmap
import random
from pathlib import Path

import numpy as np
import pytest
from support import flat
from test_resume_edges import resumed

import loaderpool
from loaderpool import Feed, Loader
from loaderpool._marks import cursor

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.fork]
DRAWS = {"random": random.random, "numpy": np.random.random, "rng": lambda: loaderpool.rng().random()}


@pytest.fixture(autouse=True)
def _no_time_to_spare(monkeypatch):
    monkeypatch.setattr(cursor, "_SHARE_OF_TIME", 1e-12)


class Buffer:
    """Its draws choose the items."""

    def __init__(self, draw, start=tuple):
        self.draw, self.start, self.left, self.calls = draw, start, list(range(60)), mmap.mmap(-1, 1)

    def __iter__(self):
        self.start()
        while self.left:
            yield self.left.pop(int(self.draw() * len(self.left)))

    def state_dict(self):
        self.calls[0] += 1
        return {"left": self.left, "table": bytes(1 << 20)}

    def load_state_dict(self, state):
        self.left = state["left"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_it_is_rarely_taken_and_resumes_exactly(draw, workers):
    def make():
        return Loader(Buffer(draw), 2, num_workers=workers, seed=0)

    assert len(list(loader := make())) == 30 and loader.dataset.calls[0] <= 2
    for steps in 1, 2, 9:
        seen, loader = [], make()
        for _ in range(2):
            seen += flat(itertools.islice(iterator := iter(loader), steps))
            loader = resumed(make, loader)
            del iterator
        assert sorted(seen + flat(loader)) == list(range(60))


def test_so_does_a_feeds():
    def make():
        return Loader(Feed(lambda: Buffer(random.random), int), 2, num_workers=1, seed=0)

    seen = flat(itertools.islice(loader := make(), 9))
    assert sorted(seen + flat(resumed(make, loader))) == list(range(60))


@pytest.mark.parametrize("start", [random.random, lambda: random.seed(7)])
@pytest.mark.parametrize("as_feed", [False, True])
def test_a_stream_that_also_draws_as_it_starts_is_read_again_from_there(start, as_feed):
    def make():
        return Loader(Feed(lambda: stream, int) if as_feed else stream, 2, num_workers=1, seed=0)

    stream = Buffer(random.random, start)
    seen = flat(itertools.islice(loader := make(), 9))
    assert seen + flat(resumed(make, loader)) == flat(make())


@pytest.mark.parametrize("as_feed", [False, True])
def test_if_that_leads_elsewhere_it_loses_nothing_and_says_that_it_repeats(as_feed):
    def make():
        return Loader(Feed(lambda: stream, int) if as_feed else stream, 2, num_workers=1, seed=0)

    stream = Buffer(random.random, random.random)
    seen = flat(itertools.islice(loader := make(), 9))
    stream.left.reverse()
    with pytest.warns(UserWarning, match="goes on from 8 before"):
        assert sorted(seen[:2] + flat(resumed(make, loader))) == list(range(60))


def test_one_that_draws_only_as_it_starts_or_later_is_exact():
    class Shuffled(Buffer):
        def __iter__(self):
            order = random.sample(range(60), 60)
            while self.left:
                len(self.left) < 50 and random.random()
                yield order[self.left.pop()]

    def make():
        return Loader(Shuffled(None), 2, num_workers=1, seed=0)

    seen = flat(itertools.islice(loader := make(), 9))
    assert seen + flat(resumed(make, loader)) == flat(make())


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_long_keys_are_checked_and_their_state_from_0_2_0_loads(kind):
    def make(shift=0):
        keys = [kind(range(start + shift, start + shift + 20)) for start in range(0, 100, 20)]
        return Loader(Identity(), None, sampler=keys, seed=0)

    class Identity:
        __getitem__ = staticmethod(np.array)

        def __len__(self):
            return 100

    (loader := make()).load_state_dict(
        json.loads((Path(__file__).parents[1] / "fixtures/long_keys_v2.json").read_text())
    )
    assert next(iter(loader))[0] == 40 and flat(resumed(make, loader)) == list(range(60, 100))
    with pytest.warns(UserWarning, match="didn't give the indices"):
        list(resumed(lambda: make(1), loader))
