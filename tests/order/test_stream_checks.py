"""A stream that is read again is checked, so that a resume never loses an item."""

import collections
import dataclasses
import itertools
import mmap
import random

import kinds
import numpy as np
import pytest
from support import flat
from test_resume_edges import resumed

from loaderpool import Feed, Loader, get_worker_info
from loaderpool._marks import digest

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.fork]


def share(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Unseeded:
    """Only its items from `start` on are shuffled, and only in those workers."""

    def __init__(self, start=0, workers=range(9), wrap=int):
        self.start, self.workers, self.wrap = start, workers, wrap

    def __iter__(self):
        items, info = list(share(range(240))), get_worker_info()
        if (info.id if info else 0) in self.workers:
            items[self.start :] = random.Random().sample(items[self.start :], len(items) - self.start)
        return map(self.wrap, items)


@pytest.mark.parametrize(
    ("stream", "options"),
    [
        (Unseeded(), {}),
        (Unseeded(start=20), {}),
        (Unseeded(), {"num_workers": 2}),
        (Unseeded(workers=[1]), {"num_workers": 2}),
        (Unseeded(), {"num_workers": 2, "in_order": False}),
        (Unseeded(start=20, workers=[1]), {"num_workers": 2, "persistent_workers": True, "pin_memory": True}),
    ],
)
def test_other_items_start_the_epoch_anew(stream, options):
    def make():
        return Loader(stream, 4, seed=0, **options)

    with make() as loader:
        list(itertools.islice(loader, 20))
        again = resumed(make, loader)
    with again, pytest.warns(UserWarning, match="starts anew"):
        assert sorted(flat(again)) == list(range(240)) and again.last_batch.number == 59


@pytest.mark.parametrize("workers", [0, 1])
def test_nothing_is_thrown_away_from_a_queue_that_reuses_its_buffer(workers):
    class Queue:
        taken = np.frombuffer(mmap.mmap(-1, 8), np.int64)

        def __iter__(self):
            buffer = np.zeros((), np.int64)
            while True:
                buffer[()], self.taken[0] = self.taken[0], self.taken[0] + 1
                yield buffer

    with Loader(Queue(), 4, seed=0, num_workers=workers) as loader:
        list(itertools.islice(loader, 20))
    waiting = int(Queue.taken[0])
    again = resumed(lambda: Loader(Queue(), 4, seed=0, num_workers=workers), loader)
    with again, pytest.warns(UserWarning, match="starts anew"):
        assert flat(itertools.islice(again, 3)) == list(range(waiting, waiting + 12))


@dataclasses.dataclass(slots=True)
class Record:
    value: object


class Plain:
    def __init__(self, value):
        self.value, self.handle = value, object()


@pytest.mark.parametrize(
    "wrap",
    [
        float,
        str,
        bytes,
        Record,
        Plain,
        np.int8,
        lambda n: np.full((99, 99), n),
        lambda n: {"a": [(n,)], "b": {"x", "y"}},
    ],
)
def test_an_items_digest_follows_its_values_alone(wrap):
    assert digest.of_item(wrap(3)) == digest.of_item(wrap(3)) != digest.of_item(wrap(4))


def test_a_webdataset_sample_is_the_same_wherever_its_shard_lies():
    assert digest.of_item({"__key__": "a", "__url__": "/one"}) == digest.of_item({"__key__": "a", "__url__": "/other"})


class Holds(kinds.OwnIterator):
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"at": self.at, "value": self.value}

    def load_state_dict(self, state):
        self.at, self.value = state["at"], state["value"]


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter(a=2),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, {1: [2]}),
        collections.defaultdict(None, {1: collections.Counter("aab")}),
        collections.deque([1], 3),
    ],
    ids=repr,
)
def test_collections_in_a_state_keep_their_type(value):
    next(iter(loader := Loader(Holds(value), seed=0)))
    again = resumed(lambda: Loader(Holds(), seed=0), loader)
    assert flat(again) == list(range(2, 10)) and repr(again.dataset.value) == repr(value)


@pytest.mark.parametrize(
    "value",
    [type("Mine", (list,), {})(), type("Mine", (dict,), {})(), collections.defaultdict(lambda: 1), np.ma.ones(1)],
)
def test_other_subclasses_are_unknown(value):
    next(iter(loader := Loader(Holds(value), seed=0)))
    with pytest.warns(UserWarning, match="not plain data"):
        again = resumed(lambda: Loader(Holds(), seed=0), loader)
    assert flat(again) == list(range(2, 10)) and again.dataset.value is None


def test_a_state_that_can_never_load_is_complained_of_once_as_it_is_taken():
    iterator = iter(loader := Loader(Feed(lambda: range(4), int), seed=0))
    loader.state_dict(), next(iterator)
    with pytest.warns(UserWarning, match="will not load.*Feed"):
        loader.state_dict()
    loader.state_dict(), list(iterator)
    assert flat(resumed(lambda: Loader(Feed(lambda: range(4), int), seed=0), loader)) == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_stream_with_a_state_keeps_its_augmentation(workers, steps):
    def make():
        return Loader(kinds.DrawsAsItGoes(), 2, seed=0, num_workers=workers)

    list(itertools.islice(iterator := iter(loader := make()), steps))
    assert flat(resumed(make, loader)) == flat(iterator)
