"""The same program on torch's loader and on ours."""

import inspect
import itertools
import pickle
import random
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import Batched, Made, Pair, assert_same, flat
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors

import loaderpool
from loaderpool.torch import DataLoader


def draws():
    return torch.rand(1).item() + random.random() + np.random.standard_normal()


def as_tuple(index):
    return torch.randn(3, 2), index, draws(), f"name {index}"


def as_dict(index):
    return {"x": np.random.rand(900).astype("f4"), "flag": index % 2 == 0, "n": np.int16(index), "s": [b"b", [draws()]]}


def as_classes(index):
    return Pair(OrderedDict(half=torch.randn(2).bfloat16()), torch.randn(4, 5, 3).permute(2, 0, 1)), range(
        index, index + 2
    )


def as_mixed(index):
    return (draws() if index % 3 else index), np.ones(2, "f4" if index % 2 else "f8"), torch.tensor(index)


def as_image(index):
    return tv_tensors.Image(torch.rand(1, 2, 2)), torch.randn(2, dtype=torch.complex64)


SAMPLES = [as_tuple, as_dict, as_classes, as_mixed, as_image]


class Split(stock.IterableDataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __iter__(self):
        info, offset = stock.get_worker_info(), random.randrange(3)
        count = self.size // (info.id + 1) if info else self.size
        return (self.make(offset + index) for index in range(count))


class Eager:
    """Draws in iter() itself, so that the number of calls shows."""

    def __iter__(self):
        return iter(torch.randperm(11).tolist())


class Endless:
    def __iter__(self):
        while True:
            yield random.randrange(9) + int(torch.randint(9, ()))


def noisy_collate(batch):
    return stock.default_collate(batch), draws()


def init(worker):
    np.random.seed((torch.initial_seed() + stock.get_worker_info().seed + worker) % 2**32)


def choose_options(rng):
    size, make = rng.randint(1, 14), rng.choice(SAMPLES)
    options = {"num_workers": rng.choice([0, 1, 2, 3]), "batch_size": rng.choice([None, 1, 3, 4])}
    options["dataset"] = rng.choice([Made, Made, Batched, Split])(size, make)
    if options["batch_size"]:
        options.update(drop_last=rng.random() < 0.3, collate_fn=rng.choice([None, None, list, noisy_collate]))
    if rng.random() < 0.3:
        options["generator"] = torch.Generator().manual_seed(rng.randrange(99))
    if options["num_workers"]:
        options.update(
            persistent_workers=rng.random() < 0.5,
            prefetch_factor=rng.choice([None, 1, 3]),
            worker_init_fn=rng.choice([None, init]),
            timeout=rng.choice([0, 60]),
        )
    if not isinstance(options["dataset"], Split):
        options |= rng.choice(
            [
                {},
                {"shuffle": True},
                {"shuffle": True},
                {"sampler": stock.WeightedRandomSampler([1, 2, 3], 9)},
                {"sampler": stock.RandomSampler(range(size), True, 40)},
                {"sampler": Eager()},
                {"sampler": Endless()},
                {"batch_sampler": [[0], [2, 1]], "batch_size": 1, "drop_last": False},
            ]
        )
    return options


def train(kind, options, stops):
    torch.manual_seed(1), random.seed(2), np.random.seed(3)
    loader, seen = kind(**options), []
    for stop in stops:
        iterator = iter(loader)
        seen.append(draws())
        seen += [(batch, draws()) for batch in itertools.islice(iterator, stop)]
    generator = options.get("generator", torch.default_generator)
    return seen, draws(), generator.get_state()


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.sweep(6)
def test_batches_and_generators_match_bit_for_bit(seed):
    results = []
    for kind in stock.DataLoader, DataLoader:
        rng = random.Random(seed)
        options = choose_options(rng)
        # How far torch's workers have read a stream at a break depends on timing.
        stops = [20, 20 if isinstance(options["dataset"], Split) else rng.choice([2, 20]), 20]
        results.append(train(kind, options, stops))
    assert_same(*results)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.sweep(2)
def test_other_start_methods_match(method):
    options = {
        "dataset": Made(9, as_tuple),
        "batch_size": 2,
        "shuffle": True,
        "num_workers": 2,
        "persistent_workers": True,
    }
    ours = train(DataLoader, {**options, "multiprocessing_context": method}, [9, 9])
    assert_same(ours, train(stock.DataLoader, options, [9, 9]))


@pytest.mark.parametrize("workers", [0, 1])
def test_strides_match_since_they_choose_the_kernels(workers):
    dataset = Made(2, lambda _: torch.randn(4, 5, 3).permute(2, 0, 1))
    ours, theirs = (next(iter(kind(dataset, 2, num_workers=workers))) for kind in (DataLoader, stock.DataLoader))
    assert ours.stride() == theirs.stride()
    assert ours.untyped_storage().resizable() == theirs.untyped_storage().resizable()


def test_it_is_torchs_class_with_torchs_signature():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (DataLoader, stock.DataLoader))
    assert [(p.name, p.default, p.kind) for p in ours][: len(theirs)] == [(p.name, p.default, p.kind) for p in theirs]
    loader = DataLoader[int](Made(5), np.int64(2), num_workers=1, max_skips=np.int8(3), persistent_workers=True)
    assert isinstance(loader, stock.DataLoader) and type(loader.batch_sampler) is stock.BatchSampler
    assert (vars(loader)["max_skips"], len(loader), len(iter(loader))) == (3, 3, 3)
    assert len(list(first := iter(loader))) == 3 and iter(loader) is first
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader)
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 3


def test_options_assigned_later_are_used():
    loader = DataLoader(Made(4), 2)
    loader.num_workers, loader.collate_fn, loader.batch_sampler.sampler = 1, sum, [3, 3, 1]
    assert list(loader) == [6, 1] and len(loader.stats().worker_busy) == 1


@pytest.mark.parametrize("kind", [DataLoader, loaderpool.Loader])
def test_torchs_worker_info_works_in_both_classes(kind):
    def describe(_):
        ours, theirs = loaderpool.get_worker_info(), stock.get_worker_info()
        return (
            theirs.id,
            theirs.num_workers,
            theirs.seed == ours.seed,
            theirs.dataset is dataset,
            torch.get_num_threads(),
        )

    dataset = Made(2, describe)
    assert [list(row) for row in kind(dataset, None, num_workers=2)] == [[0, 2, True, True, 1], [1, 2, True, True, 1]]


def test_loader_sees_that_a_stream_asked_torch_for_its_worker():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert len(list(loaderpool.Loader(Split(4, int), num_workers=2))) == 6


@pytest.mark.slow
def test_torch_may_first_be_imported_inside_a_sample(run):
    source = """
        import sys
        from loaderpool import Loader
        from support import Made

        def make(index):
            import torch
            info = torch.utils.data.get_worker_info()
            assert (info and info.num_workers) == (int(sys.argv[1]) or None)
            return torch.rand(2)

        loader = Loader(Made(4, make), 2, seed=0, num_workers=int(sys.argv[1]))
        assert "torch" not in sys.modules
        print([batch.tolist() for batch in loader])
    """
    assert run(source, 0) == run(source, 2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("key", [int, torch.Tensor, Pair])
def test_entries_in_the_collate_map_are_honoured(key, workers, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, key, lambda batch, collate_fn_map: f"{len(batch)} custom")
    dataset = Made(2, lambda i: [i, torch.ones(2), np.ones(1), Pair(1.0, 2.0)])
    ours, theirs = (list(kind(dataset, 2, num_workers=workers)) for kind in (DataLoader, stock.DataLoader))
    assert_same(ours, theirs)
    assert "2 custom" in repr(ours)


@pytest.mark.parametrize("workers", [0, 1])
def test_unequal_tensors_name_the_field_and_keep_torchs_words(workers):
    with pytest.raises(
        RuntimeError, match=r"sample\[0\].*\(1,\) in sample 0, but shape \(2,\) in sample 1.*stack expects"
    ):
        list(DataLoader(Made(2, lambda i: (torch.ones(i + 1),)), 2, num_workers=workers))


def test_a_stream_longer_than_its_length_warns():
    class Long(Split):
        def __len__(self):
            return 2

    loader = DataLoader(Long(3, int))
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert len(list(loader)) == 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dataset": stock.datapipes.iter.IterableWrapper([1]), "seed": 1}, "DataPipe"),
        ({"dataset": stock.datapipes.map.SequenceWrapper([1]), "max_skips": 1}, "DataPipe"),
        ({"seed": 1, "generator": torch.Generator()}, "generator"),
        ({"generator": np.random.default_rng()}, "generator"),
        ({"dataset": Split(1, int), "max_skips": 1}, "max_skips"),
        ({"dataset": Split(1, int), "shuffle": True, "seed": 1}, "shuffle"),
        ({"sampler": [0], "shuffle": True, "seed": 1}, "shuffle"),
        ({"batch_size": 0}, "batch_size should be a positive integer value"),
        ({"num_workers": -1}, "num_workers option should be non-negative"),
        ({"prefetch_factor": 0, "num_workers": 1}, "prefetch_factor"),
        ({"shard": (0, 1)}, "shard"),
    ],
)
def test_wrong_options_are_refused_by_name(options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        DataLoader(**{"dataset": Made(3), **options})


def test_a_feed_runs_in_both_modes():
    feed = loaderpool.Feed(lambda: range(20), lambda item: (item, torch.rand(())))
    assert flat(items for items, _ in DataLoader(feed, 3, num_workers=2)) == list(range(20))
    assert_same(list(DataLoader(feed, 3, num_workers=2, seed=1)), list(DataLoader(feed, 3, seed=1)))


def test_subclasses_keep_their_private_overrides_and_their_own_seed():
    def results(base):
        class Custom(base):
            def __init__(self, *args, **kwargs):
                self.seed = "mine"
                super().__init__(*args, **kwargs)

            @property
            def _index_sampler(self):
                return [[3, 1], [0]]

            def _get_iterator(self):
                return (10 * batch for batch in super()._get_iterator())

        loader = Custom(Made(4), num_workers=True)
        return flat(loader), loader.seed

    assert results(DataLoader) == results(stock.DataLoader) == ([30, 10, 0], "mine")


def test_a_wrapper_that_repeats_the_keyed_shuffle_gets_a_new_order_each_time():
    class Repeat:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    plain, endless = (DataLoader(Made(12), 4, True, seed=0, num_workers=1) for _ in range(2))
    object.__setattr__(endless, "batch_sampler", Repeat(endless.batch_sampler))
    assert flat(itertools.islice(endless, 9)) == flat(plain) + flat(plain) + flat(plain)
