import collections
import hashlib
import itertools
import math
import random
import threading
import tracemalloc

import numpy as np
import pytest
from support import METHODS, Batched, Made, Stream, assert_same, flat, noisy

from loaderpool import Loader, rng


def order(size, seed, epoch=0):
    sampler = Loader(Made(size), shuffle=True, seed=seed).sampler
    sampler.set_epoch(epoch)
    return sampler


def assert_uniform(counts, cells):
    """A chi-squared test at five standard deviations, both ways."""
    total = sum(counts.values())
    chi = sum(count**2 for count in counts.values()) * cells / total - total
    assert abs(chi - (cells - 1)) < 5 * math.sqrt(2 * (cells - 1)) + 5


def test_known_outputs_never_change():
    assert list(order(10, 0)) == [1, 2, 8, 9, 5, 6, 7, 0, 3, 4]
    assert list(order(10, 42, epoch=3)) == [3, 9, 7, 8, 0, 4, 5, 6, 2, 1]
    assert list(itertools.islice(order(1025, 1), 5)) == [674, 952, 819, 943, 707]
    assert list(itertools.islice(order(10**9, 2**64 - 1, epoch=7), 3)) == [590013155, 700310870, 940048660]

    def draws(index):
        return index, random.getrandbits(32), int(np.random.randint(2**31)), rng().bit_generator.random_raw()

    def digest(batches):
        return hashlib.sha256(repr(list(batches)).encode()).hexdigest()[:16]

    class Shuffled:
        def __iter__(self):
            return iter(np.random.permutation(9).tolist())

    class Draws:
        def __iter__(self):
            return map(draws, range(6))

    options = {"batch_size": 4, "seed": 5, "collate_fn": lambda batch: (batch, rng().bit_generator.random_raw())}
    assert digest(Loader(Made(9, draws), shuffle=True, **options)) == "acd834a4a3860238"
    assert digest(Loader(Made(9, draws), shuffle=True, shard=(1, 2), **options)) == "1fcb06e079ffe48a"
    assert digest(Loader(Made(9, draws), sampler=Shuffled(), **options)) == "0f36b839519b800c"
    assert digest(Loader(Draws(), **options)) == "21a41797964c5e29"


@pytest.mark.parametrize("size", [0, 1, 2, 3, 17, 1023, 1024, 1025, 2048, 2049, 100_003])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(order(size, size)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_small_dataset_is_equally_likely(size):
    sampler, counts = order(size, 0), collections.Counter()
    for epoch in range(12_000):
        sampler.set_epoch(epoch)
        counts[tuple(sampler)] += 1
    assert_uniform(counts, math.factorial(size))


@pytest.mark.parametrize("size", [100, 1025, 2048, 5000])
def test_places_neighbours_and_parity_are_even(size):
    orders = np.array([list(order(size, seed)) for seed in range(400)])
    buckets = 10 if size % 10 == 0 else 25 if size % 25 == 0 else 16
    assert_uniform(collections.Counter((orders[:, :8] * buckets // size).ravel().tolist()), buckets)
    for gap in 1, 32:
        assert_uniform(collections.Counter(((orders[:, gap:] - orders[:, :-gap]) % size).ravel().tolist()), size - 1)
    assert abs((orders == np.arange(size)).sum() - 400) < 100  # one fixed point each, on average
    assert abs(np.corrcoef(orders.ravel(), np.tile(np.arange(size), 400))[0, 1]) < 5 / math.sqrt(orders.size)


def test_a_billion_samples_take_no_memory():
    tracemalloc.start()
    try:
        assert len(set(next(iter(Loader(Made(10**9), 64, True))).tolist())) == 64
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def epochs(dataset, count=2, **options):
    with Loader(dataset, **{"batch_size": 4, "seed": 3, **options}) as loader:
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("kind", [Made, Batched])
@pytest.mark.parametrize(
    "options",
    [
        *({"num_workers": 2, "multiprocessing_context": method} for method in METHODS),
        {"num_workers": 1, "prefetch_factor": 1},
        {"num_workers": 3, "persistent_workers": True},
        {"pin_memory": True},
    ],
)
def test_batches_are_the_same_for_any_workers(kind, options):
    expected = epochs(kind(30, noisy), shuffle=True)
    assert_same(epochs(kind(30, noisy), shuffle=True, **options), expected)
    draws = np.concatenate([*expected[0], *expected[1]])[:, 1:]
    assert len(np.unique(draws)) == draws.size


class Lazy:
    def __iter__(self):
        return (random.randrange(1000) + int(np.random.randint(1000)) for _ in range(200))


def test_a_sampler_is_keyed_and_the_callers_generators_are_untouched():
    def after(action):
        random.seed(1), np.random.seed(1), np.random.standard_normal(), random.gauss(0, 1)
        return action(), (random.gauss(0, 1), random.random(), np.random.standard_normal(), np.random.random())

    alone, untouched = after(lambda: epochs(Made(0, noisy), sampler=Lazy()))
    together, also_untouched = after(lambda: epochs(Made(0, noisy), sampler=Lazy(), num_workers=2))
    assert_same(together, alone)
    assert untouched == also_untouched == after(list)[1] and not np.array_equal(alone[0][0][:, 0], alone[1][0][:, 0])


def test_streams_repeat_with_or_without_persistence():
    expected = epochs(Stream(20), num_workers=2)
    assert_same(epochs(Stream(20), num_workers=2, persistent_workers=True), expected)
    assert not np.array_equal(expected[0][0], expected[1][0])


def test_rng_belongs_to_the_sample_whatever_the_batching():
    def table(**options):
        rows = np.concatenate(epochs(Made(24, noisy), 1, shuffle=True, **options)[0])
        return dict(zip(rows[:, 0], rows[:, 3]))

    expected = table()
    assert table(batch_size=5, num_workers=2, threads_per_worker=3) == table(threads_per_worker=2) == expected
    assert table(shard=(0, 2)) | table(shard=(1, 2)) == expected
    assert flat(Loader(Made(2, lambda _: rng() is rng()))) == [True, True]


@pytest.mark.parametrize("workers", [0, 1])
def test_rng_raises_where_it_could_not_be_repeatable(workers):
    def on_own_thread(_):
        outcome = []

        def ask():
            with pytest.raises(RuntimeError):
                rng()
            outcome.append("raised")

        thread = threading.Thread(target=ask)
        thread.start(), thread.join()
        return len(outcome)

    assert flat(Loader(Made(1, on_own_thread), num_workers=workers)) == [1]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_latest_word_decides_the_epoch(workers):
    expected = [flat(batches) for batches in epochs(Made(20), 8, shuffle=True)]
    with Loader(Made(20), 4, True, seed=3, num_workers=workers, persistent_workers=workers > 0) as loader:
        loader.set_epoch(np.int64(5))
        assert [flat(loader), flat(loader)] == expected[5:7]
        for _ in range(2):
            loader.sampler.set_epoch(2)
            assert flat(loader) == expected[2]
        iterator = iter(loader)
        loader.sampler.set_epoch(7), loader.set_epoch(1)
        assert flat(iterator) == expected[1]
        iterator = iter(loader)
        first = next(iterator)
        loader.set_epoch(4)
        assert flat([first, *iterator]) == expected[2] and flat(loader) == expected[4]


def test_a_change_in_a_samplers_own_epoch_names_the_epoch():
    class Sampler(list):
        epoch = 0

    sampler = Sampler(range(4))
    expected = epochs(Made(4, noisy), 5, sampler=sampler)
    loader = Loader(Made(4, noisy), 4, sampler=sampler, seed=3, num_workers=1)
    iterator = iter(loader)
    sampler.epoch = 3
    assert_same([list(iterator), list(loader)], expected[3:])


def test_a_loader_without_a_seed_draws_one_and_shows_it():
    first, second = Loader(Made(50), shuffle=True), Loader(Made(50), shuffle=True)
    assert flat(first) == flat(Loader(Made(50), shuffle=True, seed=first.seed)) != flat(second)
