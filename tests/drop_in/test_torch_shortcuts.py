"""Each shortcut against torch's own loader."""

import functools
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import Made, assert_same, flat
from torch.utils.data._utils.collate import default_collate_fn_map

from loaderpool import Arrays
from loaderpool.torch import DataLoader

DTYPES = [torch.float32, torch.int64, torch.uint8, torch.bool, torch.bfloat16, torch.complex64]


class Shifted(stock.TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index - 1)


def column(rng, rows, dtype, shape):
    tensor = (torch.arange(2 * rows * int(np.prod(shape))) % 97).to(dtype).reshape(2 * rows, *shape)
    tensor = rng.choice([tensor[:rows], tensor[::2], tensor[:1].expand(rows, *shape)])
    if len(shape) == 3 and rng.random() < 0.5:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.numpy() if dtype in (torch.uint8, torch.bool) else tensor


def table(rng, kind, kinds, depth):
    if depth and rng.random() < 0.6:
        inner = table(rng, kind, kinds, depth - 1)
        chosen = [rng.randrange(-len(inner), len(inner)) for _ in range(rng.randint(1, 9))]
        forms = [
            chosen,
            tuple(chosen),
            np.array(chosen),
            torch.tensor(chosen),
            np.array(chosen, "i4"),
            range(len(inner))[::-1],
        ]
        return stock.Subset(inner, rng.choice([*forms, [*chosen, len(inner)]]))
    if depth:
        mixed = [(rng.choice(DTYPES[:2]) if dtype in DTYPES[:2] else dtype, shape) for dtype, shape in kinds]
        return stock.ConcatDataset(
            [table(rng, kind, mixed if rng.random() < 0.1 else kinds, depth - 1) for _ in range(3)]
        )
    rows = rng.randint(1, 9)
    columns = [column(rng, rows, *each) for each in kinds]
    if kind in (stock.TensorDataset, Shifted):
        return kind(*map(torch.as_tensor, columns))
    return columns[0] if kind is None else Arrays(**dict(zip("ab", columns)))


def strides(batch):
    if isinstance(batch, torch.Tensor):
        return [step for size, step in zip(batch.shape, batch.stride()) if size > 1]
    return [strides(part) for part in (batch.values() if isinstance(batch, dict) else batch)]


def run(kind, seed):
    rng = random.Random(seed)
    kinds = [(rng.choice(DTYPES), rng.choice([(), (5,), (2, 3, 4)])) for _ in range(rng.randint(1, 2))]
    dataset = table(rng, rng.choice([stock.TensorDataset] * 3 + [Shifted, Arrays, None]), kinds, rng.randint(0, 3))
    size, generator = len(dataset), rng.choice([None, torch.Generator().manual_seed(1)])
    more = stock.RandomSampler(dataset, num_samples=2 * size + 1, generator=generator)
    order = rng.choice([{}, {"shuffle": True}, {"shuffle": True}, {"sampler": more}, {"sampler": [0, -1, -size, size]}])
    options = {"num_workers": rng.choice([0, 0, 1]), "drop_last": rng.random() < 0.2, "generator": generator}
    torch.manual_seed(0)
    loader, seen = kind(dataset, rng.choice([1, 3, 64]), **order, **options), []
    for _ in range(2):
        iterator = iter(loader)
        try:
            for batch in iterator:
                seen.append((batch, strides(batch), torch.rand(1)))
        except (IndexError, RuntimeError, TypeError) as error:
            seen.append(type(error))
        getattr(iterator, "_shutdown_workers", list)()  # after an error, torch's waits for the collector
    return loader, [seen, (generator or torch.default_generator).get_state()]


@pytest.mark.parametrize("first", range(0, 300, 50))
@pytest.mark.sweep(6)
def test_batches_layouts_errors_and_draws_are_torchs(first):
    used = 0
    for seed in range(first, first + 50):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A shortcut")
            loader, ours = run(DataLoader, seed)
        theirs = run(stock.DataLoader, seed)[1]
        # torch's workers refuse to stack a float after an integer, where we collate.
        if not (loader.num_workers and (TypeError in theirs[0] or RuntimeError in theirs[0])):
            assert_same(ours, theirs)
        used += loader.stats().shortcut is not None
    assert used > 15


@pytest.mark.parametrize("where", ["class", "instance", "sampler"])
def test_a_patched_method_is_honoured(where, monkeypatch):
    subset = stock.Subset(stock.TensorDataset(torch.arange(4)), [0, 1, 2])
    if where == "class":
        monkeypatch.setattr(stock.TensorDataset, "__getitem__", lambda self, index: (index + 1,))
    elif where == "instance":
        subset.__getitems__ = lambda indices: [(index + 1,) for index in indices]
    else:
        subset.indices = [0, 1, 2, 3]
        monkeypatch.setattr(stock.SequentialSampler, "__iter__", lambda self: iter([1, 2, 3]))
    assert flat(batch for (batch,) in DataLoader(subset, 2)) == [1, 2, 3]


def test_changes_in_mid_epoch_are_seen_without_workers():
    def run(kind):
        whole = stock.TensorDataset(torch.arange(8))
        subset, seen = stock.Subset(whole, list(range(8))), []
        changes = [
            lambda: whole.tensors[0].share_memory_().neg_(),
            lambda: setattr(subset, "indices", [0] * 8),
            lambda: setattr(subset, "dataset", stock.TensorDataset(torch.ones(8))),
            list,
        ]
        for (batch,), change in zip(kind(subset, 2), changes):
            seen.append(batch.tolist()), change()
        return seen

    assert run(DataLoader) == run(stock.DataLoader) == [[0, 1], [-2, -3], [0, 0], [1, 1]]


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize(
    "keeps", [None, torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage, lambda t: t]
)
def test_without_workers_a_tensor_is_copied_only_if_something_else_refers_to_it(view, keeps):
    kept, addresses = [], []

    def collate(rows):
        stacked = torch.stack([torch.ones(4)] * len(rows))
        kept.append(keeps and keeps(stacked)), addresses.append(stacked.data_ptr())
        return {"x": stacked.T if view else stacked}

    (batch,) = DataLoader(Made(2), 2, collate_fn=collate)
    assert (batch["x"].data_ptr() == addresses[0]) == (keeps is None)


def test_a_tensor_over_a_kept_array_is_copied():
    array = np.zeros(3)
    (batch,) = DataLoader(Made(1), collate_fn=lambda _: torch.from_numpy(array))
    array += 1
    assert not batch.any()


@pytest.mark.parametrize("kind", [tuple, torch.Tensor, complex])
def test_a_collate_rule_ends_the_shortcut_only_where_it_applies(kind, monkeypatch):
    """Importing tensordict adds rules for its own classes."""
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: f"{len(batch)} custom")
    dataset = stock.TensorDataset(torch.arange(6))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(list(loader := DataLoader(dataset, 3)), list(stock.DataLoader(dataset, 3)))
    assert (loader.stats().shortcut is not None) == (kind is complex)


def test_without_workers_a_broadcast_stays_one():
    mask = np.ones((4, 4))
    (batch,) = DataLoader(Made(1), collate_fn=lambda _: np.broadcast_to(mask, (1000, 4, 4)))
    mask += 1
    assert batch.strides == (0, 32, 8) and (batch == 1).all()


def test_a_table_may_be_given_new_memory_while_a_batch_is_gathered(run):
    run("""
        import threading, torch
        from loaderpool.torch import DataLoader
        table, done = torch.ones(1024, 16384), threading.Event()
        def replace():
            while not done.is_set():
                table.data = torch.ones(1024, 16384)
        threading.Thread(target=replace).start()
        try:
            for _ in range(30):
                assert all(batch.all() for batch, in DataLoader(torch.utils.data.TensorDataset(table), 256))
        finally:
            done.set()
    """)


@pytest.mark.parametrize("parts", [200, 2000])
def test_a_concatenation_of_very_many_tables_takes_the_ordinary_way(parts):
    loader = DataLoader(stock.ConcatDataset(torch.arange(parts).split(1)), 64)
    assert flat(loader) == list(range(parts)) and (loader.stats().shortcut is None) == (parts == 2000)


def test_overlapping_epochs_give_the_same_tensors_and_states():
    def run(overlap):
        dataset = Made(11, lambda index: torch.rand(2) + index)
        with DataLoader(
            dataset, 2, True, num_workers=2, persistent_workers=True, seed=0, overlap_epochs=overlap
        ) as loader:
            return [(batch, loader.state_dict(), loader.last_batch.epoch) for _ in range(3) for batch in loader]

    assert_same(run(True), run(False))


@pytest.mark.parametrize(
    ("owner", "name", "replace"),
    [
        (stock.Subset, "__getitems__", lambda old: functools.wraps(old)(lambda self, rows: old(self, rows[:3]))),
        (stock.TensorDataset, "__getitem__", lambda old: lambda self, row: old(self, row % 5)),
        (torch.Tensor, "__getitem__", lambda old: lambda self, row: old(self, 0 if row == 7 else row)),
        (stock.RandomSampler, "__iter__", lambda old: stock.SequentialSampler.__iter__),
        (torch.Tensor, "tolist", lambda old: lambda self: old(self)[::-1]),
    ],
)
def test_a_patch_between_epochs_is_honoured(owner, name, replace):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(stock.Subset(stock.TensorDataset(torch.arange(16)), range(16)), 4, True)
        first = list(loader)
        with mock.patch.object(owner, name, replace(getattr(owner, name))):
            return first + list(loader)

    assert_same(run(DataLoader), run(stock.DataLoader))


def test_a_table_that_is_patched_in_mid_epoch_is_honoured_without_workers(monkeypatch):
    batches = iter(DataLoader(stock.TensorDataset(torch.arange(4)), 2))
    next(batches)
    monkeypatch.setattr(stock.TensorDataset, "__getitem__", lambda self, index: (-index,))
    assert next(batches)[0].tolist() == [-2, -3]


def test_a_patched_batch_sampler_is_honoured(monkeypatch):
    old = stock.BatchSampler.__iter__
    monkeypatch.setattr(stock.BatchSampler, "__iter__", lambda self: (batch[::-1] for batch in old(self)))
    assert flat(DataLoader(range(4), 2)) == flat(stock.DataLoader(range(4), 2)) == [1, 0, 3, 2]


def test_a_collate_rule_that_wraps_torchs_is_honoured(monkeypatch):
    old = default_collate_fn_map[torch.Tensor]
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, functools.wraps(old)(lambda rows, **_: -old(rows)))
    assert flat(DataLoader(torch.arange(4), 2)) == flat(stock.DataLoader(torch.arange(4), 2)) == [0, -1, -2, -3]
