"""A stream that never asks which worker it is in gives each item once, wherever that can be seen."""

import contextlib
import fcntl
import itertools
import json
import multiprocessing
import random
import time
from decimal import Decimal

import numpy as np
import pytest
from support import flat

from loaderpool import Loader, get_worker_info

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Whole:
    def __init__(self, size, make=int):
        self.size, self.make = size, make

    def __iter__(self):
        return map(self.make, range(self.size))


@pytest.mark.parametrize("size", [0, 3, 16, 50])
@pytest.mark.parametrize("batch_size", [None, 1, 4, 32])
@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"in_order": False, "pin_memory": True}])
@pytest.mark.sweep(3)
def test_each_item_comes_once(size, batch_size, options):
    with Loader(Whole(size, np.int64), batch_size, num_workers=3, **options) as loader:
        for _ in range(2):
            assert [value for batch in loader for value in np.ravel(batch)] == list(range(size))
            assert not size or "loaderpool.Feed" in str(loader.stats())


def test_also_if_the_collate_fn_draws_or_the_items_cannot_be_seen_through():
    loader = Loader(Whole(40), 4, num_workers=2, collate_fn=lambda items: np.array(items) + random.random())
    assert [int(value) for value in flat(loader)] == list(range(40))
    assert sum(Loader(Whole(40, Decimal), 4, num_workers=2, collate_fn=sum)) == sum(range(40))


class Chained:
    """A part that is the same for all, and then one that is split."""

    def __init__(self, common):
        self.common = common

    def __iter__(self):
        yield from range(-self.common, 0)
        me = get_worker_info()
        yield from range(me.id, 40, me.num_workers)


@pytest.mark.parametrize("common", [1, 17, 20, 24, 100])
def test_a_stream_that_splits_itself_later_loses_nothing(common):
    items = flat(Loader(Chained(common), 4, num_workers=2))
    assert sorted(each for each in items if each >= 0) == list(range(40)) and set(range(-common, 0)) <= set(items)


@pytest.mark.parametrize("steps", [1, 3, 24, 34])
def test_it_resumes(steps):
    first, second = (Loader(Chained(100), 4, num_workers=3, seed=0) for _ in range(2))
    before = flat(itertools.islice(first, steps))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert before + flat(second) == list(range(-100, 40))


class RunsOn:
    position = 0

    def __iter__(self):
        for _ in range(40):
            self.position += 1
            yield self.position


def test_a_persistent_worker_that_reads_alone_goes_on_alone():
    with Loader(RunsOn(), 4, num_workers=2, persistent_workers=True) as loader:
        assert flat(loader) + flat(loader) == list(range(1, 81))


class Dealt:
    def __init__(self, queue):
        self.queue = queue

    def __iter__(self):
        return iter(self.queue.get, None)


def test_workers_that_share_a_queue_get_all_its_items_even_if_those_are_equal():
    queue = multiprocessing.SimpleQueue()
    for item in [7] * 200 + [None] * 2:
        queue.put(item)
    loader = Loader(Dealt(queue), 4, num_workers=2)
    assert flat(loader) == [7] * 200 and "stream" not in str(loader.stats())
    queue.close()


def test_files_with_one_header_that_a_worker_init_fn_divides():
    part = []
    rows = Whole(40, lambda number: 100 * part[0] + number if number >= 30 else -1)
    loader = Loader(rows, None, num_workers=2, worker_init_fn=part.append, multiprocessing_context="fork")
    assert sorted(loader) == [-1] * 60 + [*range(30, 40), *range(130, 140)]


def test_a_worker_init_fn_that_only_seeds_divides_nothing():
    own = random.Random()
    rows = Whole(40, lambda number: own and number)
    assert list(Loader(rows, None, num_workers=2, worker_init_fn=own.seed)) == list(range(40))


class Claims:
    def __init__(self):
        self.first = multiprocessing.Semaphore()

    def __iter__(self):
        return iter([0] * 30 + [1 if self.first.acquire(block=False) else 2])


def test_files_with_one_header_that_the_workers_claim():
    assert sorted(Loader(Claims(), None, num_workers=2)) == [0] * 60 + [1, 2]


class Locked:
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with open(self.path, "w") as file:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
            yield from itertools.count()


def test_a_worker_may_stand_by_where_order_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.setattr("loaderpool._order.stream._PATIENCE", 0.1)
    with Loader(Locked(tmp_path / "lock"), 4, num_workers=2, in_order=False) as loader:
        assert flat(itertools.islice(loader, 3)) == list(range(12))


def test_a_quick_worker_does_not_run_far_ahead_while_a_slow_one_is_awaited():
    def dawdle(worker):
        time.sleep(0.3 * worker)

    with Loader(Whole(10**9), 4, num_workers=2, in_order=False, worker_init_fn=dawdle) as loader:
        batches = iter(loader)
        first = flat([next(batches)])
        assert batches._pipeline.scheduler.undelivered < 30
        assert first + flat(itertools.islice(batches, 39)) == list(range(160))


def test_items_that_differ_only_in_one_element():
    def sparse(number):
        return np.eye(1, 100_000, random.randrange(100_000), np.uint8)

    with pytest.warns(UserWarning, match="each of the 2 workers ran the whole stream.*get_worker_info"):
        assert len(list(Loader(Whole(20, sparse), 4, num_workers=2))) == 10
