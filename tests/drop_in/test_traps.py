"""Silent ways to train on wrong data with torch's loader: wrappers, collation, short epochs and a repeated order."""

import os
import warnings
from collections import deque

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import Batched, Made, assert_same, flat

from loaderpool import Loader
from loaderpool.torch import DataLoader


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [
        str(each.message) for each in caught if each.category is UserWarning and "will create" not in str(each.message)
    ]


def assert_warns_once(action, text):
    messages = said(action)
    assert len(messages) == bool(text) and all(text in message for message in messages), messages


class Forwarding:
    def __init__(self, inner=None):
        self.inner = stock.Subset(range(9), [0, 1]) if inner is None else inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        """It changes nothing."""
        return self.inner[index]


WRAPPERS = {
    "adds": lambda self, index: self.inner[index] + 100,
    "compares": lambda self, index: self.inner[index] > 0,
    "shifts": lambda self, index: self.inner[1 - index],
    "is constant": lambda self, index: self.inner[1],
    "asks another": lambda self, index: self.other[index],
    "passes on": Forwarding.__getitem__,
}
AROUND = {
    "nothing": lambda dataset: dataset,
    "a subset": lambda dataset: stock.Subset(dataset, [1, 0]),
    "a stack": lambda dataset: stock.StackDataset(dataset, Batched(2)),
    "another": lambda dataset: Forwarding(stock.Subset(dataset, deque([1, 0]))),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sweep(3)
def test_a_wrappers_own_getitem_is_called(wrapper, around, workers):
    dataset = AROUND[around](type("Wrapper", (Forwarding,), {"__getitem__": WRAPPERS[wrapper], "other": [7, 8]})())
    expected = [stock.default_collate([dataset[0], dataset[1]])]
    assert_warns_once(lambda: assert_same(list(DataLoader(dataset, 2, num_workers=workers)), expected), None)


class OnlyBatches:
    def __getitems__(self, indices):
        return [10 * index for index in indices]


@pytest.mark.parametrize(
    "members",
    [
        {},
        {"__getitem__": lambda self, index: self.inner.__getitem__(index)},
        {"__getitem__": lambda self, index: self.inner[int(index)]},
        {"__getitem__": lambda self, index: -1, "__getitems__": lambda self, indices: self.inner.__getitems__(indices)},
    ],
)
def test_a_wrapper_that_only_passes_on_or_has_batches_of_its_own_is_asked_for_batches(members):
    assert flat(DataLoader(type("Wrapper", (Forwarding,), members)(OnlyBatches()), 2)) == [0, 10]


def test_a_subclass_of_a_stack_that_overrides_getitem():
    kind = type("First", (stock.StackDataset,), {"__getitem__": lambda self, index: -self.datasets[0][index]})
    assert flat(DataLoader(kind([1, 2], [3, 4]), 2)) == [-1, -2]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "seed": 0}])
@pytest.mark.parametrize(
    "samples, dtype",
    [
        ([np.array([1], np.uint8), np.array([300], np.int32)], torch.int32),
        ([torch.ones(1).half(), torch.tensor([1e5])], torch.float32),
        ([torch.ones(1), torch.tensor([0.1], dtype=torch.float64)], torch.float64),
        ([torch.ones(1), torch.tensor([2**24 + 1])], torch.float64),
        ([torch.ones(1).bfloat16(), torch.tensor([257])], torch.float64),
        ([2**24 + 1, 0.5], torch.float64),
        ([1, 1e300], torch.float64),
        ([np.float32(1), np.int64(2**24 + 1)], torch.float64),
        ([1, 0.5], torch.float32),
        ([torch.ones(1), torch.tensor([3])], torch.float32),
    ],
)
@pytest.mark.sweep(2)
def test_collation_widens_where_a_value_would_change(samples, dtype, options):
    ((batch,),) = DataLoader([({"x": samples[0]},), [{"x": samples[1]}]], 2, **options)
    assert batch["x"].dtype == dtype
    assert batch["x"].tolist() == [each.tolist() if hasattr(each, "tolist") else each for each in samples]


def test_torchs_collate_function_inside_ones_own_widens_too():
    samples = [torch.tensor(1, dtype=torch.uint8), torch.tensor(300)]
    assert flat(DataLoader(samples, 2, num_workers=1, collate_fn=lambda batch: stock.default_collate(batch))) == [
        1,
        300,
    ]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "samples, error, text",
    [
        ([{"x": 1}, {"x": 2, "mask": 3}], KeyError, r"sample\['mask'\].*no value in sample 0, but one in sample 1"),
        ([[{"x": 1}], ({"x": 2, "mask": 3},)], KeyError, r"sample\[0\]\['mask'\]"),
        ([{"x": 0.5}, {"x": 2**53 + 1}], OverflowError, r"sample\['x'\].*would change 9007199254740993"),
    ],
)
def test_collation_refuses_to_lose_data(samples, error, text, workers, kind):
    with pytest.raises(error, match=text):
        list(kind(samples, 2, num_workers=workers))


class Split(stock.IterableDataset):
    def __len__(self):
        return 60

    def __iter__(self):
        me = stock.get_worker_info()
        return iter(range(me.id, 60, me.num_workers))


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_stream_that_is_shorter_than_its_length(kind):
    def epoch(loader, asks=True):
        asks and len(loader)
        for _ in loader:
            pass
        return str(loader.stats())

    short, whole = (kind(Split(), 32, num_workers=2, drop_last=drop_last, seed=0) for drop_last in (True, False))
    assert "short epoch" not in epoch(short, asks=False)
    assert_warns_once(lambda: epoch(short), None)
    assert "0 batches, where len(loader) said 1" in epoch(short)
    epoch(whole), next(iter(whole)), whole.load_state_dict(whole.state_dict())
    assert "short epoch" not in epoch(whole)


def train(epochs=3, shuffle=True, set_epoch=None, steps=1, peek=False, keeps=True):
    sampler = stock.DistributedSampler(range(16), 2, 0, shuffle)
    loader, optimizer = DataLoader(range(16), 2, sampler=sampler), torch.optim.SGD([torch.ones(1)], lr=1)
    peek and next(iter(loader))
    for epoch in range(epochs):
        set_epoch == "early" and sampler.set_epoch(epoch)
        iterator = iter(loader)
        set_epoch == "late" and sampler.set_epoch(epoch)
        for _ in iterator:
            optimizer = optimizer if keeps else torch.optim.SGD([torch.ones(1)], lr=1)
            for _ in range(steps):
                optimizer.step()
        optimizer.step(), optimizer.step()


def test_training_on_a_distributed_sampler_whose_epoch_never_moves():
    assert_warns_once(train, "sampler.set_epoch(epoch)")


@pytest.mark.parametrize(
    "options",
    [
        {"set_epoch": "early"},
        {"set_epoch": "late"},
        {"shuffle": False},
        {"steps": 0},
        {"steps": 2, "keeps": False},
        {"steps": 50},
        {"epochs": 1, "peek": True},
    ],
)
def test_a_distributed_sampler_that_is_used_rightly(options):
    assert_warns_once(lambda: train(**options), None)


def test_looking_through_a_dataset_runs_none_of_its_code():
    class Unhashable(type):
        def __eq__(cls, other):
            return cls is other

    class Lazy:
        __dict__ = property(lambda self: os._exit(1))
        __getattr__ = lambda self, name: os._exit(1)  # noqa: E731

    dataset = Made(8)
    dataset.odd = [Unhashable("Odd", (), {})(), Lazy()]
    dataset.first, dataset.second = dataset.odd
    with DataLoader(dataset, 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork") as loader:
        assert_warns_once(lambda: [list(loader), list(loader)], None)
