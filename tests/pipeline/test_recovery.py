"""max_restarts, max_skips and threads_per_worker."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest
from support import (
    METHODS,
    At,
    Batched,
    Made,
    alive,
    assert_same,
    descendants,
    fail,
    flat,
    full_text,
    kill_self,
    noisy,
    segfault,
    stuck_in_c,
    wait_until,
    worker_pids,
)

from loaderpool import Loader, WorkerDiedError, WorkerTimeoutError

pytestmark = pytest.mark.usefixtures("silent")


def large_and_noisy(index):
    time.sleep(0.0005)
    return np.tile(noisy(index), 2000)


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"in_order": False}])
@pytest.mark.fork
def test_random_kills_change_no_byte(options):
    dataset, rng, helpers = Made(400, large_and_noisy), random.Random(0), descendants()
    loader = Loader(dataset, 2, True, seed=1, num_workers=3, max_restarts=1000, **options)
    batches = []
    for batch in loader:
        batches.append(batch.copy())
        if rng.random() < 0.1:
            os.kill(rng.choice(sorted(descendants() - helpers)), signal.SIGKILL)
    expected = list(Loader(dataset, 2, True, seed=1))
    if not loader.in_order:
        batches.sort(key=lambda batch: batch[0, 0]), expected.sort(key=lambda batch: batch[0, 0])
    assert_same(batches, expected)
    assert loader.stats().restarts > 5


@pytest.mark.parametrize("method", METHODS)
def test_a_dead_worker_is_replaced_with_a_warning(method, tmp_path, caplog):
    dataset = Made(12, At(5, segfault, tmp_path / "once"))
    assert flat(Loader(dataset, 2, num_workers=2, max_restarts=1, multiprocessing_context=method)) == list(range(12))
    (message,) = caplog.messages
    assert "SIGSEGV while loading sample 5" in message and "restart 1 of max_restarts=1" in message


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.fork
def test_a_stuck_worker_is_replaced(tmp_path, caplog, pin_memory):
    dataset = Made(12, At(5, stuck_in_c, tmp_path / "once"))
    assert flat(Loader(dataset, 2, num_workers=2, max_restarts=1, timeout=2, pin_memory=pin_memory)) == list(range(12))
    assert "timed out" in caplog.text


@pytest.mark.parametrize(("action", "kind"), [(kill_self, WorkerDiedError), (stuck_in_c, WorkerTimeoutError)])
@pytest.mark.fork
def test_past_max_restarts_comes_the_error(action, kind):
    loader = Loader(Made(12, At(5, action)), num_workers=2, max_restarts=2, timeout=2)
    with pytest.raises(kind) as caught:
        list(loader)
    assert caught.value.index == 5 and "max_restarts=2" in full_text(caught.value) and loader.stats().restarts == 2


def test_limits_count_for_each_epoch_and_cover_a_death_between_epochs():
    helpers = descendants()
    with Loader(Made(6, At(1, fail)), 2, num_workers=2, persistent_workers=True, max_restarts=1, max_skips=1) as loader:
        for _ in range(3):
            assert flat(loader) == [0, 2, 3, 4, 5]
            os.kill(pid := min(descendants() - helpers), signal.SIGKILL)
            wait_until(lambda pid=pid: not alive(pid))


@pytest.mark.parametrize("kind", [Made, Batched])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "threads_per_worker": 3}])
def test_a_sample_that_raises_is_left_out(kind, options, caplog):
    loader = Loader(kind(9, At(0, fail, make=At(5, fail))), 3, max_skips=2, **options)
    assert [batch.tolist() for batch in loader] == [[1, 2], [3, 4], [6, 7, 8]]
    assert caplog.messages == [f"Skipped sample {index}: ValueError: corrupt file" for index in (0, 5)]
    assert (loader.stats().skipped, loader.stats().samples) == ((0, 5), 7)


def test_a_skip_leaves_the_other_samples_their_draws():
    whole = np.concatenate(list(Loader(Made(8, noisy), 4, seed=0)))
    holed = np.concatenate(list(Loader(Made(8, At(1, fail, make=noisy)), 4, seed=0, max_skips=1, num_workers=1)))
    assert_same(holed[:, [0, 3]], np.delete(whole, 1, axis=0)[:, [0, 3]])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_only_collate_refuses_is_found(workers):
    assert flat(Loader([0, None, 2, 3], 4, max_skips=1, num_workers=workers)) == [0, 2, 3]
    with pytest.raises(ValueError, match="shape"):  # no one sample is to blame
        list(Loader([np.ones(1), np.ones(2)], 2, max_skips=1, num_workers=workers))


@pytest.mark.parametrize(
    ("kind", "action", "threads", "restarts"),
    [(Made, kill_self, 1, 2), (Made, stuck_in_c, 1, 2), (Batched, kill_self, 1, 3), (Made, segfault, 3, 2)],
)
def test_a_sample_that_kills_twice_is_left_out(kind, action, threads, restarts):
    options = {"max_skips": 1, "max_restarts": 5, "timeout": 2, "threads_per_worker": threads}
    loader = Loader(kind(9, At(4, action)), 3, num_workers=2, **options)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 5], [6, 7, 8]]
    assert (loader.stats().skipped, loader.stats().restarts) == ((4,), restarts)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("batch_size", "max_skips", "index"), [(4, 1, 3), (2, 5, 2), (None, 5, 2)])
def test_too_many_skips_or_a_whole_batch_raise_the_samples_error(workers, batch_size, max_skips, index):
    with pytest.raises(ValueError, match="corrupt") as caught:
        list(Loader(Made(8, At(2, fail, make=At(3, fail))), batch_size, num_workers=workers, max_skips=max_skips))
    assert "max_skips" in full_text(caught.value) and f"sample {index}" in full_text(caught.value)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.fork
def test_threads_fetch_side_by_side_and_keep_the_order(workers):
    together = threading.Barrier(4, timeout=20)
    dataset = Made(32, lambda index: (together.wait(), index)[1])
    assert flat(Loader(dataset, 8, num_workers=workers, threads_per_worker=4)) == list(range(32))
    with pytest.raises(ValueError, match="corrupt") as caught:
        list(Loader(Made(32, At(13, fail)), 8, num_workers=workers, threads_per_worker=4))
    assert "while loading sample 13" in full_text(caught.value)


def test_a_sample_is_either_skipped_or_delivered(tmp_path):
    loader = Loader(Made(4, At(0, fail, tmp_path / "once", lambda i: None if i == 2 else i)), 4, max_skips=2)
    assert flat(loader) == [1, 3] and loader.stats().skipped == (0, 2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, np.stack])
@pytest.mark.fork
def test_each_thread_may_reuse_a_buffer_of_its_own(workers, collate_fn):
    local = threading.local()

    def make(index):
        vars(local).setdefault("buffer", np.empty(4))[:] = index
        return local.buffer

    loader = Loader(Made(32, make), 16, num_workers=workers, threads_per_worker=2, collate_fn=collate_fn)
    assert flat(batch[:, 0] for batch in loader) == list(range(32))


def in_pairs(samples):
    if len(samples) % 2:
        raise ValueError(f"{len(samples)} samples make no pairs")
    return samples


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Made, Batched])
@pytest.mark.parametrize("bad", [1, 3])
def test_a_collate_fn_that_refuses_the_shortened_batch_is_blamed_and_no_good_sample(bad, kind, workers):
    iterator = iter(loader := Loader(kind(8, At(bad, fail)), 4, num_workers=workers, collate_fn=in_pairs, max_skips=9))
    with pytest.raises(ValueError, match="3 samples make no pairs") as caught:
        next(iterator)
    assert f"of 3 samples and not 4. max_skips had left out sample {bad} (ValueError" in full_text(caught.value)
    assert list(iterator) == [[4, 5, 6, 7]] and loader.stats().skipped == ()


def test_a_death_that_no_epoch_has_read_is_reported_once_to_the_next_that_does():
    with Loader(Made(4), 2, num_workers=1, persistent_workers=True, max_restarts=1, pin_memory=True) as loader:
        next(iterator := iter(loader))
        os.kill(worker_pids(iterator)[0], signal.SIGKILL)
        wait_until(lambda: iterator._pipeline.pool._links[0].is_dead)
        iter(loader), iter(loader)
        assert flat(loader) == [0, 1, 2, 3] and loader.stats().restarts == 1
