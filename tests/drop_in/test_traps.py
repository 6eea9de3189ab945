"""The silent ways to train on wrong data: each gets one warning, its near misses none, and the batches stay torch's."""

import functools
import itertools
import mmap
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import Made, assert_same

from loaderpool import Loader, default_collate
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


class Owner(Made):
    def __init__(self, generator, draw):
        super().__init__(16)
        self.settings, self.draw = {"noise": generator}, draw

    def __getitem__(self, index):
        return self.draw(self.settings["noise"], index)


GENERATORS = [
    (np.random.default_rng, lambda own, index: own.random()),
    (np.random.RandomState, lambda own, index: own.random()),
    (random.Random, lambda own, index: own.random()),
    (torch.Generator, lambda own, index: torch.rand((), generator=own)),
]


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 2, "seed": 0}, {"num_workers": 1}])
@pytest.mark.parametrize("make, draw", GENERATORS)
@pytest.mark.sweep(2)
def test_workers_that_repeat_an_owned_generators_draws(make, draw, options):
    loader = DataLoader(Owner(make(), draw), 4, True, **options)
    assert_warns_once(lambda: [list(loader) for _ in range(3)], "generator dataset.settings['noise']")


def seed_own(worker):
    stock.get_worker_info().dataset.settings["noise"].seed(torch.initial_seed())


class SameShuffle(stock.IterableDataset):
    def __init__(self):
        self.own = random.Random(0)

    def __iter__(self):
        me = stock.get_worker_info()
        return itertools.islice((self.own.random() for _ in range(16)), me.id, None, me.num_workers)


@pytest.mark.parametrize(
    "dataset, options",
    [
        (Owner(random.Random(), lambda own, index: own.random()), {"worker_init_fn": seed_own}),
        (Owner(random.Random(), lambda own, index: own.seed(index) or own.random()), {}),
        (Owner(random.Random(), lambda own, index: own.seed(0) or own.random()), {}),
        (Owner(random.Random(), lambda own, index: index), {}),
        (Owner(np.random.mtrand._rand, lambda own, index: own.random()), {}),
        (Owner(random.Random(), lambda own, index: own.random()), {"num_workers": 0}),
        (Owner(random.Random(), lambda own, index: own.random()), {"num_workers": 1, "persistent_workers": True}),
        (SameShuffle(), {}),
    ],
)
def test_generators_that_are_used_rightly(dataset, options):
    with DataLoader(dataset, 2, **{"num_workers": 2, **options}) as loader:
        assert_warns_once(lambda: [list(loader) for _ in range(3)], None)


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor


class Staged:
    epoch, side, title = 0, 32, "unused"

    def __init__(self):
        self.steps, self.items, self.calls, self.handle, self.log = [Scale(1)], list(range(99)), 0, None, []
        self.shared, self.missing = mmap.mmap(-1, 1), float("nan")
        self.spare, self.factor = Scale(1), 1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.calls += 1
        self.handle = self.handle or "opened"
        self.log.append(self.missing)
        return self.steps[0](self.items[index]) + self._extra()

    def _extra(self):
        return self.epoch + self.side + self.shared[0]


@pytest.mark.parametrize(
    "change, path",
    [
        (lambda loader, data: setattr(data, "side", 64), "dataset.dataset.side"),
        (lambda loader, data: data.set_epoch(1), "dataset.dataset.epoch"),
        (lambda loader, data: setattr(data, "steps", [Scale(2)]), "dataset.dataset.steps[0].factor"),
        (lambda loader, data: data.items.reverse(), "dataset.dataset.items"),
        (lambda loader, data: setattr(loader, "collate_fn", len), "collate_fn was changed"),
        (lambda loader, data: setattr(data, "steps", [abs]), "dataset.dataset.steps"),
        (lambda loader, data: setattr(data.spare, "factor", 5), None),
        (lambda loader, data: setattr(data, "factor", 5), None),
        (lambda loader, data: setattr(data, "side", 32), None),
        (lambda loader, data: setattr(data, "title", "new"), None),
        (lambda loader, data: data[0], None),
        (lambda loader, data: data.shared.write(b"5"), None),
        (lambda loader, data: setattr(data, "steps", [Scale(1)]), None),
        (lambda loader, data: setattr(loader, "collate_fn", functools.partial(sum, start=0)), None),
        (lambda loader, data: (setattr(data, "side", 64), loader.close()), None),
    ],
)
def test_a_change_that_persistent_workers_do_not_see(change, path):
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": functools.partial(sum, start=0)}
    with DataLoader(stock.Subset(data := Staged(), range(4)), 2, **options) as loader:
        list(loader), change(loader, data)
        assert_warns_once(lambda: [list(loader), list(loader)], path)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_that_the_workers_do_get(persistent):
    with DataLoader(data := Staged(), 2, num_workers=1, persistent_workers=persistent) as loader:
        tell = loader.set_epoch if persistent else data.set_epoch
        assert_warns_once(lambda: [(tell(epoch), list(loader)) for epoch in range(3)], None)


class Forwarding:
    def __init__(self):
        self.inner = stock.Subset(range(9), [0, 1])

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        """It changes nothing."""
        return self.inner[index]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "members, text",
    [
        ({"__getitem__": lambda self, index: self.inner[index] + 100}, "Wrapper.__getitem__ is never called"),
        ({"__getitem__": lambda self, index: self.inner[index][0]}, "Wrapper.__getitem__ is never called"),
        ({"__getitem__": lambda self, index: self.inner.__getitem__(index)}, None),
        ({"__getitem__": lambda self, index: -index, "__getitems__": None}, None),
        ({"__getitem__": lambda self, index: -index, "__getitems__": lambda self, indices: indices}, None),
        ({"__getitem__": lambda self, index: self.inner[int(index)]}, None),
        ({"__getitem__": lambda self, index: self.inner[index + 1]}, "never called"),
        ({}, None),
    ],
)
def test_a_wrapper_that_is_bypassed(members, text, workers):
    dataset = type("Wrapper", (Forwarding,), members)()
    loader, expected = DataLoader(dataset, 2, num_workers=workers), list(stock.DataLoader(dataset, 2))
    assert_warns_once(lambda: [assert_same(list(loader), expected) for _ in range(2)], text)


@pytest.mark.parametrize(
    "samples, text",
    [
        ([np.array([1], np.uint8), np.array([300], np.int32)], "data: sample 1 is changed"),
        ([{"x": torch.ones(1).half()}, {"x": torch.tensor([1e5])}], "sample['x'] of sample 1 is changed"),
        ([torch.ones(1), torch.tensor([2**24 + 1])], "is changed"),
        ([{"x": 1}, {"x": 2, "mask": 3}], "loses the key 'mask'"),
        ([[{"x": 1}], ({"x": 2, "mask": 3},)], "sample[0] of sample 1 loses the key 'mask'"),
        ([np.array([1], np.uint8), np.array([200], np.int32)], None),
        ([torch.ones(1), torch.tensor([0.1], dtype=torch.float64)], None),
        ([torch.ones(1), torch.tensor([float("nan")]).half()], None),
        ([1, 0.1], None),
        ([{"x": 1, "y": "a"}, {"y": "b", "x": 2}], None),
    ],
)
def test_collation_that_loses_data(samples, text):
    loader = DataLoader(samples * 2, 2, num_workers=1)
    assert_warns_once(lambda: [list(loader), list(loader)], text)


def test_so_does_our_own_collate_function():
    assert_warns_once(lambda: default_collate([{"x": 1}, {"x": 2, "y": 3}]), "loses the key 'y'")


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

    short, whole = (kind(Split(), 32, num_workers=2, drop_last=drop_last, seed=0) for drop_last in (True, False))
    assert_warns_once(lambda: epoch(short, asks=False), None)
    assert_warns_once(lambda: [epoch(short), epoch(short)], "0 batches, not 1")
    assert_warns_once(
        lambda: [epoch(whole), next(iter(whole)), whole.load_state_dict(whole.state_dict()), epoch(whole)], None
    )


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
