import copy
import gc
import itertools
import os
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    METHODS,
    At,
    Batched,
    Made,
    Stream,
    alive,
    descendants,
    eventually,
    flat,
    once_polling,
    own_pid,
    slab_bytes,
)

import loaderpool
from loaderpool import Loader

WORKERS = pytest.mark.parametrize("workers", [0, 2])


@pytest.mark.parametrize("method", METHODS)
def test_batches_come_in_order_from_the_workers(method, silent):
    loader = Loader(Made(10), 4, num_workers=2, multiprocessing_context=method)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    pids = set(flat(Loader(Made(8, own_pid), num_workers=2, multiprocessing_context=method)))
    assert len(pids) == 2 and os.getpid() not in pids


@WORKERS
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2, "drop_last": True}, [[0, 1], [2, 3]]),
        ({"batch_size": None}, [0, 1, 2, 3, 4]),
        ({"batch_size": 2, "sampler": [4, 4, 0]}, [[4, 4], [0]]),
        ({"batch_size": 2, "sampler": np.array([4, 4, 0])}, [[4, 4], [0]]),
        ({"batch_sampler": [[1], (2, 0), np.array([3, 4])]}, [[1], [2, 0], [3, 4]]),
        ({"batch_sampler": [{1}, {2: 0}.keys()]}, [[1], [2]]),
        ({"batch_size": 3, "collate_fn": sum}, [3, 7]),
        ({"batch_size": 9}, [[0, 1, 2, 3, 4]]),
        ({"batch_size": 9, "drop_last": True}, []),
    ],
)
@pytest.mark.parametrize("kind", [Made, Batched])
def test_batching_options(workers, options, expected, kind):
    loader = Loader(kind(5), num_workers=workers, **options)
    assert [np.asarray(batch).tolist() for batch in loader] == expected
    assert len(loader) == len(iter(loader)) == len(expected)


@WORKERS
def test_keys_may_be_anything_and_samplers_endless_or_unsized(workers):
    assert flat(Loader({"a": 1, ("b", 2): 5}, sampler=[("b", 2), "a"], num_workers=workers)) == [5, 1]
    endless = Loader(Made(0), 2, sampler=itertools.count(), num_workers=workers)
    assert flat(itertools.islice(endless, 50)) == list(range(100))
    with pytest.raises(TypeError):
        len(endless)
    assert list(Loader([], shuffle=True, num_workers=workers)) == []


@WORKERS
def test_a_batch_sampler_may_reuse_its_list(workers):
    def batches():
        batch = []
        for start in range(0, 20, 2):
            batch[:] = start, start + 1
            yield batch

    assert flat(Loader(Made(20), batch_sampler=batches(), num_workers=workers)) == list(range(20))


@WORKERS
def test_a_samplers_error_comes_after_its_batches_and_stays(workers):
    def sampler():
        yield from range(3)
        raise KeyError("no more")

    iterator = iter(Loader(Made(9), sampler=sampler(), num_workers=workers))
    assert flat(itertools.islice(iterator, 3)) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(KeyError, match="no more"):
            next(iterator)


@pytest.mark.parametrize(
    ("drop_last", "expected"), [(False, [[0, 2], [1, 3], [4, 6], [5]]), (True, [[0, 2], [1, 3], [4, 6]])]
)
def test_streams_take_turns_and_each_has_its_own_tail(drop_last, expected):
    with (
        warnings.catch_warnings(),
        Loader(Stream(7), 2, num_workers=2, drop_last=drop_last, persistent_workers=True) as loader,
    ):
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            assert [batch[:, 0].tolist() for batch in loader] == expected


def test_a_huge_batch_size_on_a_stream_means_all_of_it():
    (batch,) = Loader((np.full(1000, i) for i in range(5)), 10**9)
    assert batch[:, 0].tolist() == [0, 1, 2, 3, 4]


def test_worker_info_and_init_fn():
    def init(worker):
        loaderpool.get_worker_info().dataset.make = lambda _: (
            worker,
            info().id,
            info().num_workers,
            info().seed - worker,
        )

    info = loaderpool.get_worker_info
    rows = list(Loader(Made(2), None, num_workers=2, worker_init_fn=init))
    assert [row[:3] for row in rows] == [(0, 0, 2), (1, 1, 2)] and rows[0][3] == rows[1][3]
    assert info() is None


def test_out_of_order_delivery_passes_a_slow_batch(tmp_path):
    gate = tmp_path / "gate"
    iterator = iter(Loader(Made(12, At(0, lambda: eventually(gate.exists, 20))), num_workers=2, in_order=False))
    early = flat(itertools.islice(iterator, 6))
    gate.touch()
    assert 0 not in early and sorted(early + flat(iterator)) == list(range(12))


def test_batches_gather_behind_a_slow_one(tmp_path):
    gate = tmp_path / "gate"

    def make(index):
        if index == 100:
            gate.touch()
        return index if index or eventually(gate.exists, 20) else -1

    assert flat(Loader(Made(120, make), num_workers=2)) == list(range(120))


def test_workers_persist_only_when_asked_and_close_ends_them():
    loader = Loader(Made(4, own_pid), num_workers=2)
    assert not set(flat(loader)) & set(flat(loader))
    with Loader(Made(4, own_pid), num_workers=2, persistent_workers=True) as loader:
        pids = set(flat(loader))
        assert set(flat(loader)) == pids
        iterator = iter(loader)
    assert not any(map(alive, pids))
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    assert len(set(flat(loader)) - pids) == 2


def test_slabs_outlast_workers_until_close():
    loader = Loader(Made(32, lambda i: np.full(50_000, i)), 4, num_workers=2)
    assert sum(len(batch) for batch in loader) == 32
    assert slab_bytes() >= loader.stats().shared_bytes > 0
    loader.close()
    assert slab_bytes() == loader.stats().shared_bytes == 0


def test_iterators_of_one_loader_are_independent():
    loader = Loader(Made(40, lambda i: np.full(10_000, i)), 2, num_workers=2)
    for _ in range(2):
        pairs = [(a[0, 0], b[-1, -1]) for a, b in zip(loader, loader)]
        assert pairs == [(i, i + 1) for i in range(0, 40, 2)]


def test_a_dataset_that_refers_to_its_loader_is_collected():
    before = descendants()
    dataset = Made(4)
    dataset.loader = Loader(dataset, num_workers=1, persistent_workers=True)
    assert flat(dataset.loader) == [0, 1, 2, 3]
    del dataset
    gc.collect()
    assert eventually(lambda: descendants() == before, 5)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_used_loader_goes_on_with_the_next_epoch(clone):
    with Loader(Made(20), 5, True, num_workers=1, persistent_workers=True) as loader:
        first = flat(loader)
        with clone(loader) as twin:
            assert flat(twin) == flat(loader) != first


def test_threads_may_make_share_and_close_iterators(silent):
    loader = Loader(Made(400), 2, num_workers=2, persistent_workers=True)
    with ThreadPoolExecutor(1) as pool:
        iterator = pool.submit(iter, loader).result()
    with ThreadPoolExecutor(3) as pool:
        assert sorted(itertools.chain(*pool.map(flat, [iterator] * 3))) == list(range(400))
    loader.close()
    sleepy = Loader(Made(1, lambda _: time.sleep(60)), num_workers=1)
    iterator = iter(sleepy)
    closer = once_polling(sleepy.close)
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    closer.join()


def test_a_dataset_may_use_a_loader_itself():
    def nested(index):
        before = loaderpool.rng()
        total = sum(flat(Loader(Made(index + 1), num_workers=index % 2)))
        return total if loaderpool.rng() is before else -1

    assert flat(Loader(Made(4, nested), num_workers=2)) == [0, 1, 3, 6]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"batch_size": True}, "batch_size"),
        ({"batch_size": None, "drop_last": True}, "drop_last"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": 10**6}, "num_workers"),
        ({"shuffle": "False"}, "shuffle"),
        ({"shuffle": True, "sampler": [0]}, "sampler"),
        ({"sampler": 3}, "sampler"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler"),
        ({"collate_fn": "stack"}, "collate_fn"),
        ({"timeout": 1}, "timeout"),
        ({"timeout": float("nan"), "num_workers": 1}, "timeout"),
        ({"prefetch_factor": 2}, "prefetch_factor"),
        ({"prefetch_factor": 0, "num_workers": 1}, "prefetch_factor"),
        ({"persistent_workers": True}, "persistent_workers"),
        ({"multiprocessing_context": "thread", "num_workers": 1}, "multiprocessing_context"),
        ({"multiprocessing_context": "fork"}, "multiprocessing_context"),
        ({"seed": "1"}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"max_skips": -1}, "max_skips"),
        ({"threads_per_worker": 257}, "threads_per_worker"),
        ({"shard": (2, 2)}, "shard"),
        ({"shard": "yes"}, "shard"),
        ({"shard": 1}, "shard"),
        ({"shard": (0, 2), "shuffle": True}, "seed"),
        ({"shard": (0, 2), "sampler": [0]}, "shard"),
        ({"dataset": 5}, "dataset"),
        ({"dataset": Stream(1), "shuffle": True}, "shuffle"),
        ({"dataset": Stream(1), "shard": (0, 2)}, "shard"),
        ({"dataset": Stream(1), "max_restarts": 1}, "max_restarts"),
        ({"dataset": Stream(1), "max_skips": 1}, "max_skips"),
        ({"dataset": Stream(1), "threads_per_worker": 2}, "threads_per_worker"),
        ({"dataset": loaderpool.Feed(list, int), "shard": (0, 2)}, "shard"),
    ],
)
def test_wrong_options_are_refused_by_name(options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        Loader(**{"dataset": Made(8), **options})


def test_numpy_options_mean_the_same_as_plain_ones():
    plain = Loader(Made(21), 4, True, num_workers=1, drop_last=True, timeout=9, seed=7, shard=(1, 2))
    odd = Loader(
        Made(21), np.int32(4), np.True_, num_workers=np.int64(1), drop_last=1, timeout=np.float32(9), seed=np.uint8(7),
        shard=[np.int64(1), np.int64(2)],
    )  # fmt: skip
    assert flat(odd) == flat(plain) and odd.state_dict() == plain.state_dict()
    with pytest.raises(ValueError, match="batch_size"):
        plain.batch_size = 2
