"""`Subset`, `ConcatDataset` and `StackDataset` hide no sample, and change no batch."""

import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import At, Batched, Made, assert_same, fail, flat, full_text, kill_self

import loaderpool
from loaderpool import WorkerDiedError
from loaderpool.torch import DataLoader

# In each, the loader's sample 5 is the dataset's sample 6.
WRAPPERS = {
    "subset": lambda data: stock.Subset(data, range(1, 9)),
    "twice": lambda data: stock.Subset(stock.Subset(data, torch.arange(9)), np.arange(1, 9)),
    "concat": lambda data: stock.Subset(stock.ConcatDataset([Made(1), data]), list(range(2, 10))),
    "stack": lambda data: stock.Subset(stock.StackDataset(Made(9), stock.StackDataset(x=data)), range(1, 9)),
}
EACH = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@EACH
@pytest.mark.parametrize(("action", "kind"), [(fail, ValueError), (kill_self, WorkerDiedError)])
def test_an_error_or_a_crash_names_the_sample(wrap, action, kind):
    with pytest.raises(kind) as caught:
        list(DataLoader(wrap(Made(9, At(6, action))), 4, num_workers=1))
    assert "while loading sample 5" in full_text(caught.value)


@EACH
def test_samples_are_timed_and_skipped_one_by_one(wrap):
    calls = []
    make = At(6, lambda: time.sleep(0.2), make=At(2, fail, make=int))
    loader = DataLoader(wrap(Made(9, lambda index: (calls.append(int(index)), make(index))[1])), 4, max_skips=1)
    assert len(list(loader)) == 2 and calls == list(range(1, 9))
    assert (loader.stats().slowest[0][0], loader.stats().skipped, loader.stats().samples) == (5, (1,), 7)


@EACH
def test_threads_fetch_side_by_side(wrap):
    together = threading.Barrier(4, timeout=30)
    dataset = wrap(Made(9, lambda index: together.wait() * 0 + int(index)))
    assert_same(list(DataLoader(dataset, 4, threads_per_worker=4)), list(stock.DataLoader(wrap(Made(9)), 4)))


def nested(rng, depth=0):
    kind = rng.choice(["plain", "batched"] if depth == 3 else ["plain", "subset", "subset", "tuple", "dict"])
    if kind in ("plain", "batched"):
        return (Made if kind == "plain" else Batched)(8, lambda index: torch.rand(()) + random.random() + index)
    if kind == "subset":
        return stock.Subset(nested(rng, depth + 1), rng.choice([list, np.array])(rng.choices(range(8), k=8)))
    parts = [nested(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return stock.StackDataset(*parts) if kind == "tuple" else stock.StackDataset(**dict(zip("abc", parts)))


def test_the_draws_come_in_torchs_order():
    for seed in range(60):
        dataset, results = nested(random.Random(seed)), []
        for kind in DataLoader, stock.DataLoader:
            torch.manual_seed(0), random.seed(0)
            results.append(list(kind(dataset, 3, shuffle=True, collate_fn=list if seed % 3 == 0 else None)))
        assert_same(*results)


def test_a_getitems_inside_or_of_a_subclass_is_still_called():
    class Whole(Made):
        def __getitems__(self, indices):
            return [-index for index in indices]

    class Doubled(stock.Subset):
        def __getitems__(self, indices):
            return [2 * value for value in super().__getitems__(indices)]

    assert flat(DataLoader(stock.Subset(Whole(4), [1, 2]), 2)) == [-1, -2]
    assert flat(DataLoader(Doubled(Made(4), [1, 2]), 2)) == [2, 4]
    assert_same(list(DataLoader(stock.StackDataset(Made(2), Whole(2)), 2)), [[torch.arange(2), -torch.arange(2)]])


@pytest.mark.parametrize("options", [{}, {"threads_per_worker": 3}, {"num_workers": 1}])
def test_rng_is_the_samples_own(options):
    dataset = Made(8, lambda _: loaderpool.rng().random())
    expected = flat(DataLoader(dataset, 4, seed=0))
    assert flat(DataLoader(stock.Subset(dataset, range(8)), 2, seed=0, **options)) == expected


@EACH
def test_a_reused_buffer_is_safe(wrap):
    buffer = torch.zeros(2)
    ours = DataLoader(wrap(Made(9, lambda index: buffer.fill_(int(index)))), 4)
    assert_same(list(ours), list(stock.DataLoader(wrap(Made(9, lambda index: torch.full((2,), float(index)))), 4)))
