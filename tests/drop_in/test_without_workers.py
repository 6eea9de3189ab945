"""What is quicker without workers is still torch's, and still safe."""

import collections

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import Made, Pair, assert_same

from loaderpool.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LARGE = 20_000


def both(*arguments, **options):
    results = []
    for kind in DataLoader, stock.DataLoader:
        torch.manual_seed(0)
        loader = kind(*arguments, **options)
        results.append([list(loader), list(loader), torch.rand(1)])
    assert_same(*results)


def test_single_samples_are_converted_as_by_torch():
    inner = [np.ones(2), np.int8(3), np.array(["a"]), b"b", None, 1.5, Pair(np.ones(1), (1, 2))]
    both([(torch.ones(2), {"x": inner}), collections.OrderedDict(y=np.zeros(1)), "text"], None)


def test_stored_rows_are_soon_handed_out_as_they_are():
    rows = torch.zeros(20, LARGE)
    same = [row.data_ptr() == rows[index].data_ptr() for index, row in enumerate(DataLoader(rows, None))]
    assert same == [False] * 8 + [True] * 12


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("size", "slots", "start", "held"),
    [(LARGE, 1, 0, 2), (LARGE, 2, 0, 3), (LARGE, 7, 0, 2), (LARGE, 20, 0, 40), (LARGE, 1, 20, 40), (4, 1, 20, 2)],
)
def test_a_reused_buffer_changes_no_batch_that_the_loop_holds(size, slots, start, held, wrap):
    stored, ring = np.arange(40.0).repeat(size).reshape(40, size), np.zeros((slots, size))

    def make(index):
        ring[index % slots] = index
        return wrap(stored[index] if index < start else ring[index % slots])

    kept = collections.deque(maxlen=held)
    for index, batch in enumerate(DataLoader(Made(40, make), None)):
        kept.append(batch)
        assert [int(each[-1]) for each in kept] == list(range(index + 1))[-held:]


@pytest.mark.parametrize(("options", "start"), [({}, 0), ({"seed": 0}, 15)])
def test_a_loop_that_writes_on_its_batches_leaves_the_dataset_alone(options, start):
    rows = torch.zeros(20, LARGE)
    for index, row in enumerate(DataLoader(rows, None, **options)):
        row += index >= start
    assert not rows.any()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_sampler_as_sampler_is_torchs(drop_last, workers):
    table = stock.TensorDataset(torch.randn(100, 3), torch.arange(100))
    for sampler in stock.RandomSampler(table), stock.SequentialSampler(table), range(99, -1, -1):
        for size in 25, 30:
            both(table, None, sampler=stock.BatchSampler(sampler, size, drop_last), num_workers=workers)


def test_any_key_of_a_tensor_dataset_gives_torchs_rows():
    table = stock.TensorDataset(torch.randn(40, 3), torch.arange(40))
    keys = [
        np.arange(20),
        torch.arange(5),
        [1, -1],
        np.arange(40) < 9,
        torch.eye(2).long(),
        3,
        slice(2),
        [],
        [True] * 40,
    ]
    both(table, None, sampler=keys)
    both(stock.TensorDataset(torch.randn(3, 40).T), None, sampler=keys[:2])
    assert len(list(loader := DataLoader(table, None, sampler=keys))) == loader.stats().samples == len(keys)
    assert "selected" in loader.stats().shortcut


def test_a_sampler_may_reuse_its_key():
    def keys(key):
        for start in range(0, 80, 20):
            key[:] = range(start, start + 20)
            yield key

    for key in [], np.zeros(20, int):
        batches = DataLoader(Made(1, np.array), None, sampler=keys(key), num_workers=1)
        assert torch.cat(list(batches)).tolist() == list(range(80))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("replacement", [False, True])
def test_rows_that_require_grad_give_torchs_gradients(split, replacement):
    results = []
    for kind in DataLoader, stock.DataLoader:
        torch.manual_seed(0)
        points = torch.randn(30, 3, requires_grad=True)
        dataset = stock.TensorDataset(points, points.sum(1), torch.arange(30))
        dataset = stock.random_split(dataset, [20, 10])[0] if split else dataset
        batches = list(loader := kind(dataset, 8, sampler=stock.RandomSampler(dataset, replacement)))
        sum((x.square().sum(1) * y * torch.rand(len(y))).sum() for x, y, _ in batches).backward()
        results.append([batches, points.grad])
        assert kind is stock.DataLoader or replacement or "selected" in loader.stats().shortcut
    assert_same(*results)
