"""`Pack` over Arrow's buffers, and `Mix` and `shard` under DataLoader."""

import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import tqdm
from support import assert_same, flat
from texts import documents
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler, random_split

import loaderpool.torch
from loaderpool import Feed, Mix, Pack
from loaderpool.torch import DataLoader, adopt

tqdm.tqdm.monitor_interval = 0  # or the tables would start a thread that never ends
DOCS = documents(0, 60, 9)


def table(**columns):
    whole = datasets.Dataset.from_dict(columns or {"input_ids": DOCS, "labels": [[-t for t in doc] for doc in DOCS]})
    return datasets.concatenate_datasets([whole.shard(3, part, contiguous=True) for part in range(3)])


def batches(dataset, **options):
    return list(DataLoader(dataset, 4, **options))


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda each: each,
        lambda each: each.shuffle(0),
        lambda each: each.select(range(7, 50)).with_format("torch"),
        lambda each: each.select([5, 5, 59, 0]).with_format("numpy", ["labels"]),
        lambda each: each.shuffle(0)["input_ids"],
        lambda each: each.cast_column("input_ids", datasets.LargeList(datasets.Value("uint16"))),
    ],
)
def test_a_table_gives_what_its_rows_give(change, split):
    source = change(table())
    pack = Pack(source, 16, split=split)
    loader = DataLoader(pickle.loads(pickle.dumps(pack)), 4, num_workers=1)
    assert_same(list(loader), batches(Pack(list(source), 16, split=split), shortcuts=False))
    assert "gathered from a Pack" in str(loader.stats())


def test_pyarrows_own_containers_and_other_types():
    column, expected = pa.array([[0], *DOCS], pa.list_(pa.int16()))[1:], batches(Pack(DOCS, 16))
    chunks = pa.chunked_array([column[:9], column[:0], column[9:]])
    for source in column, chunks, pa.table({"input_ids": chunks}), column.cast(pa.list_(pa.uint64())):
        assert_same(batches(Pack(source, 16)), expected)
    fixed = {"mask": (pa.bool_(), [True, False]), "weight": (pa.float32(), [0.5, 2])}
    columns = {name: pa.array([row[::-1], row, row], pa.list_(kind, 2)) for name, (kind, row) in fixed.items()}
    (row,) = Pack(pa.table(columns).slice(1), 5)
    assert_same(row["mask"], np.array([True, False, True, False, False]))
    assert_same(row["weight"], np.float32([0.5, 2, 0.5, 2, 0]))


def test_a_transform_is_followed_even_if_it_comes_later():
    source = table(input_ids=DOCS)
    pack = Pack(source, 16)
    before = iter(DataLoader(pack, 4))
    next(before)
    source.set_transform(lambda rows: {"input_ids": [np.array(doc) + 1 for doc in rows["input_ids"]]})
    expected = batches(Pack([[token + 1 for token in doc] for doc in DOCS], 16))
    assert_same(list(before), expected[1:])
    assert_same(batches(Pack(source, 16)), expected)


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (None, "document {} is null"),
        ([1, None], "Document {} has a null among"),
        ([1], "fields of document {} should have one length"),
    ],
)
def test_a_flawed_row_is_named_at_once_unless_it_is_left_out(other, text):
    source = table(a=[[1, 2]] * 6, b=[[3, 4]] * 4 + [other, [5, 6]])
    for chosen, number in (source, 4), (source.select([5, 4, 0]), 1):
        with pytest.raises(ValueError, match=text.format(number)):
            Pack(chosen, 4)
    assert Pack(source.select([5, 3]), 4)[0]["b"].tolist() == [5, 6, 3, 4]


def test_other_mistakes_with_a_table_are_named_at_once():
    with pytest.raises(ValueError, match="Document 2 has 1 tokens.*`lengths` is wrong"):
        Pack(table(a=[[1]] * 3), 4, lengths=[1, 1, 2])
    with pytest.raises(TypeError, match="Field 'text' of document 0 is text"):
        Pack(table(a=[[1]] * 3, text=["x"] * 3), 4)
    with pytest.raises(TypeError, match="map-style"):
        Pack(table().to_iterable_dataset(), 4)


def test_an_empty_table_has_no_rows():
    assert (
        len(Pack(table().filter(lambda row: False), 4)) == len(Pack(pa.chunked_array([], pa.list_(pa.int8())), 4)) == 0
    )


def test_a_series_is_read_by_position_and_a_null_in_an_arrow_array_is_named():
    series = pd.Series(DOCS).sample(30, random_state=0)
    assert_same(batches(Pack(series, 16)), batches(Pack(series.tolist(), 16)))
    assert list(Mix([series], [1], 30)) == list(Mix([series.tolist()], [1], 30))
    with pytest.raises(TypeError, match="Document 0.*without nulls"):
        Pack([pa.array([1, None])], 4)


def test_split_and_mixed_packs_are_gathered():
    part, _ = random_split(Pack(table(input_ids=DOCS), 8), [0.9, 0.1])
    mix = Mix([part, Pack([torch.tensor(doc) for doc in DOCS], 8)], torch.tensor([0.7, 0.3]), 30)
    loader = DataLoader(mix, 4, num_workers=2)
    assert_same(list(loader), list(torch.utils.data.DataLoader(mix, 4)))
    assert "gathered from a Mix" in str(loader.stats())


def two_epochs():
    mix = Mix([range(50), range(100, 150)], {0: [1, 0], 6: [1, 1]}, 12)
    return mix, [list(mix.set_epoch(epoch) or mix) for epoch in (1, 0)][::-1]


@pytest.mark.parametrize("seed", [None, 0])
def test_no_way_to_say_shuffle_changes_a_mix(seed):
    mix, expected = two_epochs()
    for loader in (
        DataLoader(mix, 4, True, seed=seed),
        DataLoader(mix, 4, sampler=RandomSampler(mix), seed=seed),
        adopt(torch.utils.data.DataLoader(mix, 4, True), seed=seed),
    ):
        assert [flat(loader), flat(loader)] == expected


def test_a_shuffle_that_is_torchs_own_is_named():
    mix, expected = two_epochs()
    loaderpool.torch.install()
    try:
        loader = torch.utils.data.DataLoader(mix, 4, True)
        with pytest.warns(UserWarning, match="shuffles a Mix"):
            assert [sorted(flat(loader)) for _ in range(2)] == list(map(sorted, expected))
    finally:
        loaderpool.torch.uninstall()


@pytest.mark.parametrize("tells", [True, False])
def test_one_ranks_look_at_a_batch_leaves_the_ranks_of_a_mix_together(tells):
    for rank in range(2):
        mix, expected = two_epochs()
        loader = DataLoader(mix, 2, sampler=(sampler := DistributedSampler(mix, 2, rank)))
        for epoch in range(2):
            if rank == 0:
                next(iter(loader))
            if tells:
                sampler.set_epoch(epoch)
            assert flat(loader) == expected[epoch][rank::2]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"dataset": range(24), "batch_size": 2, "sampler": WeightedRandomSampler([1, 2] * 12, 24, False)},
        lambda: {"dataset": range(24), "batch_sampler": BatchSampler(RandomSampler(range(24)), 2, False)},
        lambda: {"dataset": range(24), "batch_sampler": np.arange(24).reshape(12, 2).tolist()},
        lambda: {"dataset": Feed(lambda: torch.randperm(24).tolist(), int), "batch_size": 2},
        lambda: {"dataset": torch.arange(26).reshape(13, 2), "batch_size": None, "drop_last": True},
    ],
)
def test_dataloader_divides_any_order(arguments):
    loaders = [DataLoader(**arguments(), seed=0, shard=(rank, 3)) for rank in range(3)]
    shares = list(map(flat, loaders))
    assert sorted(sample for share in shares for sample in share) == list(range(24))
    assert [len(share) for share in shares] == [8] * 3
    assert isinstance(loaders[0].dataset, Feed) or len(loaders[0]) == 4
