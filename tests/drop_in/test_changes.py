"""What the loop changes between epochs reaches persistent workers, and a harmless change alters no batch."""

import array
import collections
import functools
import mmap
import os
import random
import sqlite3
import types

import numpy as np
import pandas as pd
import pytest
import torch
import torch.utils.data as stock
from support import Made, flat, worker_pids

import loaderpool
from loaderpool import Feed, Loader
from loaderpool.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")

PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LARGE, MIDDLE = 5_000_000, 1_234_567


class Slots:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 0


class Holder:
    def __init__(self, held, read):
        self.held, self.read = held, read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(self.read(self.held))


def item(key):
    return lambda held: held[key], lambda held: held.__setitem__(key, 1)


def within(key, read, write):
    return lambda held: read(held[key]), lambda held: write(held[key])


def attribute(name):
    return lambda held: getattr(held, name), lambda held: setattr(held, name, 1)


def set_cell(frame):
    frame.loc[30, "label"] = 1


HOLDERS = {
    "list": (lambda: [0] * 40, *item(30)),
    "long list": (lambda: [0] * 2 * MIDDLE, *item(MIDDLE)),
    "list past the budget": (lambda: [0] * LARGE, *item(MIDDLE)),
    "dict": (lambda: dict.fromkeys(range(100_000), 0), *item(54_321)),
    "order of a dict": (
        lambda: {0: 0, 1: 1},
        lambda held: next(iter(held)),
        lambda held: held.update({0: held.pop(0)}),
    ),
    "set": (set, len, lambda held: held.add(5)),
    "deque": (lambda: collections.deque([0, 0]), *item(1)),
    "bytes": (lambda: bytearray(40), *item(30)),
    "array.array": (lambda: array.array("d", [0] * 40), *item(30)),
    "array": (lambda: np.zeros(40), *item(30)),
    "reversed column": (lambda: np.zeros((40, 3))[::-1, 1], *item(30)),
    "large untouched array": (lambda: np.zeros(LARGE), *item(MIDDLE)),
    "large array": (lambda: np.full(LARGE, 0.0), *item(MIDDLE)),
    "its edge": (lambda: np.full(LARGE, 0.0), *item(-1)),
    "objects": (lambda: np.array([0] * 40, object), *item(30)),
    "inside those": (lambda: np.array([{"label": 0} for _ in range(40)]), *within(30, *item("label"))),
    "tensor": (lambda: torch.zeros(40), *item(30)),
    "large tensor": (lambda: torch.zeros(LARGE), *item(MIDDLE)),
    "parameter": (
        lambda: torch.nn.Linear(2, 2).requires_grad_(False),
        lambda held: held.bias[0] == 1,
        lambda held: held.bias.fill_(1),
    ),
    "data frame": (lambda: pd.DataFrame({"label": [0] * 40, "text": "a"}), lambda held: held.label[30], set_cell),
    "new column": (lambda: pd.DataFrame({"a": [0]}), lambda held: "b" in held, lambda held: held.insert(1, "b", 1)),
    "lists in a column": (
        lambda: pd.DataFrame({"tags": [[0], [0]]}),
        lambda held: held.tags[1][0],
        lambda held: held.tags[1].insert(0, 1),
    ),
    "its index, twice": (
        lambda: pd.DataFrame({"a": [0, 1]}, np.arange(2)),
        lambda held: held.a[0],
        lambda held: [setattr(held, "index", np.array(order)) for order in ([0, 1], [1, 0])],
    ),
    "records": (lambda: [{"label": 0} for _ in range(3000)], *within(1234, *item("label"))),
    "arrays in a tuple": (lambda: (1, [np.zeros(3)]), *within(1, *within(0, *item(2)))),
    "behind the data": (
        lambda: [[[{} for _ in range(99)] for _ in range(999)], [[[[[0]]]]]],
        lambda held: held[1][0][0][0][0][0],
        lambda held: held[1][0][0][0][0].insert(0, 1),
    ),
    "namespace": (lambda: types.SimpleNamespace(size=0), lambda held: held.size, attribute("size")[1]),
    "slots": (Slots, *attribute("value")),
    "class": (
        lambda: type("Local", (), {"size": 0})(),
        lambda held: held.size,
        lambda held: setattr(type(held), "size", 1),
    ),
    "partial": (
        lambda: functools.partial(sum, [], start=0),
        lambda held: held(),
        lambda held: held.keywords.update(start=1),
    ),
}


if hasattr(np.dtypes, "StringDType"):
    HOLDERS["text"] = lambda: np.array(["0" * 30], "T"), lambda held: held[0], lambda held: held.fill("1".zfill(30))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_reaches_the_workers_and_nothing_else_replaces_them(holder):
    make, read, write = HOLDERS[holder]
    with DataLoader(data := Holder(make(), read), 2, **PERSISTENT) as loader:
        first = worker_pids(iter(loader))
        assert flat(loader) == flat(loader) == [0] * 4 and worker_pids(loader._iterator) == first
        write(data.held)
        assert flat(loader) == [1] * 4 and "since dataset.held" in str(loader.stats())
        second = worker_pids(loader._iterator)
        assert flat(loader) == [1] * 4 and worker_pids(loader._iterator) == second


SIZE, index = 0, 0


class Reads(Made):
    index = 0

    def __getitem__(self, key):
        return self._size() + self.index

    def _size(self):
        return SIZE


def test_a_global_counts_if_the_code_reads_it_and_not_if_it_only_has_an_attributes_name(monkeypatch):
    with DataLoader(Reads(2), **PERSISTENT) as loader:
        first = worker_pids(iter(loader))
        monkeypatch.setitem(globals(), "index", 5)
        assert flat(loader) == [0, 0] and worker_pids(loader._iterator) == first
        monkeypatch.setitem(globals(), "SIZE", 3)
        assert flat(loader) == [3, 3]


@pytest.mark.parametrize("dataset", [range(4), Feed(lambda: range(4), int)])
def test_a_collate_fn_that_is_changed_or_replaced(dataset):
    with Loader(dataset, 2, collate_fn=functools.partial(sum, start=0), **PERSISTENT) as loader:
        assert list(loader) == [1, 5]
        loader.collate_fn.keywords["start"] = 10
        assert list(loader) == [11, 15]
        loader.collate_fn = max
        assert list(loader) == [1, 3]


def test_a_write_is_not_hidden_by_a_later_fork():
    data = Holder(np.full(LARGE, 0.0), lambda held: held[MIDDLE])
    with DataLoader(data, 4, **PERSISTENT) as train, DataLoader(range(2), **PERSISTENT) as validation:
        list(train)
        data.held[MIDDLE] = 1
        list(validation)
        assert flat(train) == [1] * 4


def test_workers_that_write_on_their_large_array_are_replaced_at_most_once():
    data = Holder(np.full(LARGE, 0.0), lambda held: held.fill(0) or 0)
    with DataLoader(data, 2, **PERSISTENT) as loader:
        list(loader), list(loader)
        second = worker_pids(loader._iterator)
        assert flat(loader) == [0] * 4 and worker_pids(loader._iterator) == second


def test_shared_memory_needs_no_new_workers():
    held = [torch.zeros(1).share_memory_(), np.frombuffer(mmap.mmap(-1, 8))]
    with DataLoader(Holder(held, lambda held: held[0][0] + held[1][0]), 4, **PERSISTENT) as loader:
        list(loader)
        first, held[0][0], held[1][0] = worker_pids(loader._iterator), 1, 2
        assert flat(loader) == [3] * 4 and worker_pids(loader._iterator) == first


class Ordered(Made):
    epoch, order = 0, None

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, None

    def __getitem__(self, index):
        self.order = self.order or [self.epoch * 10 + each for each in range(self.size)]
        return self.order[index]


@pytest.mark.parametrize("options", [{}, {"seed": 0, "overlap_epochs": True}])
@pytest.mark.parametrize("through_loader", [False, True])
def test_set_epoch_and_the_cache_that_it_empties(through_loader, options):
    with DataLoader(data := Ordered(4), **PERSISTENT, **options) as loader:
        pids = set()
        for epoch in range(3):
            (loader if through_loader else data).set_epoch(epoch)
            assert flat(loader) == [epoch * 10 + each for each in range(4)]
            pids.update(worker_pids(loader._iterator))
        assert len(pids) == (2 if through_loader else 6)


def test_a_change_before_the_loaders_set_epoch_is_not_lost():
    with DataLoader(data := Ordered(2), **PERSISTENT) as loader:
        list(loader)
        data.size = 3
        loader.set_epoch(1)
        assert flat(loader) == [10, 11, 12]


class Noisy:
    """It has all that a new worker would have to go on with."""

    title, table, late = "", None, None

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.table is None:
            self.table, self.late = self.own.random(12), random.Random(torch.initial_seed())
        mine = self.own.random(), self.late.random()
        return np.array([self.table[index], *mine, random.random(), np.random.random(), torch.rand(()).item()])


def seed_own(worker):
    stock.get_worker_info().dataset.own = np.random.default_rng(random.getrandbits(32))


@pytest.mark.parametrize("stop", [None, 2])
@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 2, "worker_init_fn": seed_own}])
def test_a_harmless_change_alters_no_batch(options, stop):
    def run(kind):
        torch.manual_seed(0)
        loader, seen = kind(data := Noisy(), 2, True, persistent_workers=True, **options), []
        for epoch in range(3):
            data.title = [f"epoch {epoch}"]
            seen += [batch.tolist() for batch, _ in zip(loader, range(stop or 99))]
        return seen, torch.rand(()).item()

    assert run(DataLoader) == run(stock.DataLoader)


@pytest.mark.parametrize("stop", [1, 9])
def test_nor_the_draws_of_a_generator_that_was_reseeded_or_is_yet_to_be(stop):
    def run(title):
        torch.manual_seed(0)
        data = Made(32, lambda index, own=random.Random(0): own.random() if index > 20 else 0.0)  # noqa: B008
        with DataLoader(data, 2, **PERSISTENT) as loader:
            first = [batch.tolist() for batch, _ in zip(loader, range(stop))]
            return first, title and setattr(data, "title", title), flat(loader)

    assert run(["new"]) == run(None)


class Visits:
    def __init__(self, args):
        self.args, self.visits = args, [0] * 4

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.visits[index] += 1
        return self.visits[index] * vars(self.args)["".join("by")]


def test_an_attribute_that_the_code_never_names_is_set_and_the_workers_keep_what_they_have():
    with DataLoader(Visits(args := types.SimpleNamespace(by=1, step=0)), 2, **PERSISTENT) as loader:
        for epoch in range(1, 4):
            assert flat(loader) == [epoch * args.by] * 4
            args.step, args.by = args.step + 1, args.by * 10


@pytest.mark.parametrize("when", ["before", "between"])
def test_an_array_whose_memory_is_gone_and_a_lazy_module(when, tmp_path):
    tensor, mapped = torch.ones(LARGE * 2), np.memmap(tmp_path / "map", np.uint8, "w+", shape=LARGE)
    held = [tensor.numpy(), np.memmap(tmp_path / "map", np.uint8, "c"), mapped, torch.nn.LazyLinear(1)]
    with DataLoader(Holder(held, len), 2, **PERSISTENT) as loader:
        assert when == "before" or flat(loader) == [4] * 4
        tensor.share_memory_(), held[1]._mmap.close(), mapped._mmap.close()
        assert flat(loader) == flat(loader) == [4] * 4


def test_nor_the_numbers_of_rng():
    def run(title):
        torch.manual_seed(0)
        with DataLoader(data := Made(4, lambda _: loaderpool.rng().random()), **PERSISTENT) as loader:
            return flat(loader), title and setattr(data, "title", title), flat(loader)

    assert run(["new"]) == run(None)


@pytest.mark.parametrize(
    "renew", [lambda data: data.held.seed(5), lambda data: setattr(data, "held", random.Random(5))]
)
def test_a_generator_that_the_loop_seeds_starts_anew_and_one_that_it_draws_from_runs_on(renew):
    data, zero, five = Holder(random.Random(0), lambda own: own.random()), random.Random(0), random.Random(5)
    with DataLoader(data, 4, num_workers=1, persistent_workers=True) as loader:
        for _ in range(2):
            assert flat(loader) == [zero.random() for _ in range(4)]
            data[0]
        renew(data)
        assert flat(loader) == [five.random() for _ in range(4)]


class Cached:
    def __init__(self, cache):
        self.cache, self.database, self.is_open = cache, None, False

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if not self.is_open:
            self.database, self.is_open = sqlite3.connect(":memory:"), True
        is_hit = (self.cache.get(index) if isinstance(self.cache, dict) else self.cache[index]) is not None
        if not is_hit:
            self.cache[index] = torch.full((3,), float(index)), {"label": index}
        return self.cache[index][1]["label"], is_hit


@pytest.mark.parametrize("make", [dict, lambda: [None] * 8])
def test_a_look_at_a_sample_leaves_the_workers_their_caches(make):
    with DataLoader(data := Cached(make()), 2, **PERSISTENT) as loader:
        for epoch in range(3):
            assert [hit for _, hits in loader for hit in hits.tolist()] == [epoch > 0] * 8
            data[epoch]
        data.cache[7] = torch.full((3,), 7.0), {"label": -1}
        assert [label for labels, _ in loader for label in labels.tolist()][7] == -1
    data.database.close()


def test_a_worker_that_has_died_leaves_no_legacy_and_its_successor_repeats_no_draws():
    data = Made(8, lambda index: random.random())
    with DataLoader(data, 2, num_workers=1, persistent_workers=True) as loader:
        first = flat(loader)
        os.kill(worker_pids(loader._iterator)[0], 9)
        data.title = ["new"]
        assert len({*first, *flat(loader)}) == 16


class Rows(stock.IterableDataset):
    def __init__(self):
        self.position, self.scale, self.transform = 0, [1], int

    def __iter__(self):
        stock.get_worker_info().id  # noqa: B018
        for _ in range(2):
            self.position += 1
            yield self.transform(self.position * self.scale[0])


def test_a_stream_gets_plain_values_and_keeps_its_position():
    with DataLoader(rows := Rows(), num_workers=1, persistent_workers=True) as loader:
        assert flat(loader) == [1, 2]
        rows.scale[0], rows.position = 10, 1
        assert flat(loader) == [30, 40]
        rows.position, rows.transform = 0, lambda value: -value
        assert flat(loader) == [-10, -20]


def test_a_streams_worker_init_fn_runs_again_for_what_it_had_divided():
    class Files(stock.IterableDataset):
        def __iter__(self):
            return iter(self.files)

    def divide(worker):
        files.files = files.files[worker::2]

    (files := Files()).files = [0, 1, 2, 3]
    with DataLoader(files, worker_init_fn=divide, **PERSISTENT) as loader:
        list(loader)
        files.files = [4, 5, 6, 7]
        assert flat(loader) == [4, 5, 6, 7]
