import itertools
import mmap
import multiprocessing
import os
import time
import types
from functools import partial

import numpy as np
import pytest
from support import (
    METHODS,
    At,
    Made,
    assert_same,
    check_images,
    fail,
    flat,
    full_text,
    image,
    kill_self,
    noisy,
    wait_until,
)
from test_resume import Stateful, check_every_step

from loaderpool import Feed, Loader, WorkerDiedError, WorkerTimeoutError, get_worker_info


def calls(make, count):
    return lambda: map(make, range(count))


@pytest.mark.parametrize("method", METHODS)
def test_the_batches_are_the_same_with_or_without_workers(method):
    feed = Feed(partial(range, 50), noisy)
    alone = Loader(feed, 4, seed=0)
    with Loader(feed, 4, seed=0, num_workers=2, multiprocessing_context=method, persistent_workers=True) as loader:
        for _ in range(2):
            batches = list(loader)
            assert_same(batches, list(alone))
            assert np.concatenate(batches)[:, 0].tolist() == list(range(50))


def test_one_process_reads_a_queue_and_all_workers_transform(tmp_path):
    queue = multiprocessing.SimpleQueue()
    for item in *range(40), None:
        queue.put(item)

    def source():
        assert get_worker_info() is None
        return ((item, os.getpid()) for item in iter(queue.get, None))

    def transform(pair):
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(tmp_path)) == 3)
        return *pair, os.getpid()

    items, readers, workers = zip(*Loader(Feed(source, transform), None, num_workers=3, in_order=False))
    queue.close()
    assert items == tuple(range(40)) and len(set(readers)) == 1 and len({*workers, *readers, os.getpid()}) == 5


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "pin_memory": True}])
def test_large_items_and_a_reused_buffer(options):
    def source():
        pixels = image(0)[0]
        for index in range(61):
            pixels[:] = index
            yield pixels, index

    loader = Loader(Feed(source, tuple), 2, drop_last=True, **options)
    assert [label for batch in loader for label in check_images(batch)] == list(range(60))


@pytest.mark.fork
@pytest.mark.parametrize("workers, gathered", [(1, 0), (2, 1024)])
def test_reading_ahead_is_bounded(workers, gathered):
    """Batches gather behind the slow first one only if there is another worker to make them."""
    read = memoryview(mmap.mmap(-1, 8)).cast("q")

    def source():
        for read[0] in itertools.count():
            yield read[0]

    iterator = iter(Loader(Feed(source, At(0, partial(time.sleep, 1))), num_workers=workers))
    for _ in range(5):
        next(iterator)
        time.sleep(0.1)
    assert 4 <= read[0] <= 5 + 4 * workers + gathered


@pytest.mark.fork
def test_a_killed_or_stuck_feeder_is_an_error(silent):
    with pytest.raises(WorkerDiedError, match="SIGKILL.*feeder"):
        list(Loader(Feed(calls(At(5, kill_self), 9), int), num_workers=2, max_restarts=3))
    with pytest.raises(WorkerTimeoutError, match="feeder"):
        list(Loader(Feed(calls(At(5, partial(time.sleep, 60)), 9), int), num_workers=2, timeout=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_come_at_their_place(workers):
    iterator = iter(Loader(Feed(calls(At(5, fail), 9), At(2, fail)), num_workers=workers))
    assert flat(itertools.islice(iterator, 2)) == [0, 1]
    with pytest.raises(ValueError, match="corrupt") as caught:
        next(iterator)
    assert "sample 2" in full_text(caught.value) and flat(itertools.islice(iterator, 2)) == [3, 4]
    for _ in range(2):
        with pytest.raises(ValueError, match="corrupt"):
            next(iterator)


def test_a_transforming_worker_is_replaced_and_bad_items_are_skipped(tmp_path):
    transform = At(7, kill_self, tmp_path / "once", At(3, fail))
    loader = Loader(Feed(calls(int, 12), transform), 2, num_workers=2, max_restarts=1, max_skips=1)
    assert flat(loader) == [i for i in range(12) if i != 3] and loader.stats().skipped == (3,)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_feed_resumes_only_through_its_sources_state(workers):
    def make(workers):
        return lambda: Loader(Feed(partial(Stateful, float), noisy), 2, seed=0, num_workers=workers)

    check_every_step(make(workers), make(2 - workers))
    loader = Loader(Feed(calls(int, 9), int), num_workers=workers)
    next(iter(loader))
    with pytest.warns(UserWarning, match="will not load"), pytest.raises(ValueError, match="no state_dict"):
        loader.load_state_dict(loader.state_dict())


def test_misuse_is_named():
    with pytest.raises(TypeError, match="source should be a function"):
        Feed(range(3), int)
    with pytest.raises(RuntimeError, match="Every worker would read"):
        list(Loader(Made(1, lambda _: list(Feed(list, int))), num_workers=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_items_are_safe_from_a_reused_object_and_from_a_transform_that_is_retried(workers):
    def source():
        item = {"raw": bytearray(1), "box": types.SimpleNamespace()}
        for item["raw"][0] in range(8):
            item["box"].value = item["raw"][0]
            yield item

    def transform(item):
        item["box"].value *= 10
        return None if item["raw"][0] == 2 else item["box"].value + item["raw"][0]

    assert flat(Loader(Feed(source, transform), 4, num_workers=workers, max_skips=1)) == [0, 11, 33, 44, 55, 66, 77]


def test_an_abandoned_task_still_reads_whole_items(tmp_path):
    def source():
        size = 20_000 + 1000 * (salt := int(np.random.randint(9)))
        return (np.full(size, salt + i) for i in range(30))

    def transform(item):
        time.sleep(0.02)
        if item.min() != item.max() or len(item) % 1000:
            (tmp_path / "torn").touch()
        return item[0]

    with Loader(Feed(source, transform), num_workers=2, persistent_workers=True, prefetch_factor=4, seed=0) as loader:
        for _ in range(8):
            assert len(list(itertools.islice(loader, 2))) == 2
    assert not (tmp_path / "torn").exists()
