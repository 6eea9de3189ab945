"""A cluster's batches are those of local workers."""

import contextlib
import json
import multiprocessing
import os
import random
from itertools import islice

import numpy as np
import pytest
import ray
import torch
from large import Large
from launching import ROOT, snippets
from nodes import CPUS, stored_bytes
from split_early import AtImport, WhenUnpickled
from support import At, Made, Seasons, Stream, assert_same, check_images, eventually, fail, image, noisy
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import IterableDataset, TensorDataset

import loaderpool
from loaderpool import Arrays, Feed, Loader
from loaderpool.ray import RayCluster
from loaderpool.torch import DataLoader

SPREAD = RayCluster(scheduling_strategy="SPREAD")


def both(kind, make_dataset, *arguments, **options):
    """Two epochs and a broken-off one between them, here and there."""
    results = []
    for cluster in None, SPREAD:
        torch.manual_seed(5)
        with kind(make_dataset(), *arguments, num_workers=2, persistent_workers=True, cluster=cluster, **options) as it:
            results.append((list(it), next(iter(it)), list(it)))
    assert_same(*results)
    assert len(results[1][0]) > 2
    return it, results[1]


def remember(worker):
    loaderpool.get_worker_info().dataset.make.action = fail


def own_noise(index):
    """Threads share the global generators, and draw from them in any order."""
    return np.array([index, loaderpool.rng().random()])


@pytest.mark.parametrize(("threads", "make"), [(1, noisy), (2, own_noise)])
def test_keyed_with_threads_skips_overlap_pinning_and_worker_init_fn(threads, make):
    options = {"threads_per_worker": threads, "max_skips": 1, "overlap_epochs": True, "pin_memory": True}
    loader, _ = both(
        Loader, lambda: Made(50, At(7, int, make=make)), 4, True, seed=3, worker_init_fn=remember, **options
    )
    assert loader.stats().skipped == (7,)


@pytest.mark.parametrize("options", [{}, {"prefetch_factor": 40}, {"seed": 0}, {"seed": 0, "overlap_epochs": True}])
@pytest.mark.slow
def test_many_cheap_batches_in_bundles_and_an_epoch_that_is_broken_off(options):
    both(DataLoader, lambda: Made(1000, noisy), 2, True, timeout=60, **options)


def test_a_stream():
    both(Loader, lambda: Stream(41), 4, seed=0)


def test_a_feed_with_large_items_and_lambdas():
    both(Loader, lambda: Feed(lambda: map(image, range(30)), lambda item: (item[0], noisy(item[1]))), 4, seed=0)


@pytest.mark.filterwarnings("error:The dataset has writable")
def test_a_shortcut_over_a_memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(40_000).reshape(100, -1))
    loader, _ = both(Loader, lambda: Arrays(np.load(tmp_path / "rows.npy", "r"), np.arange(100)), 8, True, seed=0)
    assert "Arrays" in loader.stats().shortcut


class Draws(IterableDataset):
    def __init__(self):
        self.views = list(torch.arange(60_000).to(torch.uint16).view(12, -1))

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for view in self.views[info.id :: info.num_workers]:
            yield {"view": view, "draws": (torch.rand(2), random.random(), np.random.rand()), "seed": info.seed}


def test_stock_mode_draws_as_torch_does():
    _, (first, _, _) = both(DataLoader, Draws, 2)
    torch.manual_seed(5)
    assert_same(first, list(torch.utils.data.DataLoader(Draws(), 2, num_workers=2)))


class Scaled(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] * self.scale


def test_a_small_shared_tensor_is_brought_up_to_date_for_each_epoch():
    dataset = Scaled(torch.arange(4))
    dataset.scale = torch.tensor(1).share_memory_()
    with DataLoader(dataset, 4, num_workers=1, persistent_workers=True, cluster=SPREAD) as loader:
        for scale in 1, 3, 1:
            dataset.scale.fill_(scale)
            assert [batch.tolist() for batch in loader] == [[0, scale, 2 * scale, 3 * scale]]


@pytest.mark.parametrize("kind", ["large tensor", "array of a tensor", "raw array", "memory map"])
def test_other_shared_memory_gets_a_warning_if_it_could_go_stale(kind, tmp_path):
    dataset = Made(4)
    dataset.labels = {
        "large tensor": lambda: torch.zeros(400_000).share_memory_(),
        "array of a tensor": lambda: torch.zeros(4).share_memory_().numpy()[1:],
        "raw array": lambda: np.frombuffer(multiprocessing.RawArray("d", 4)),
        "memory map": lambda: np.memmap(tmp_path / "labels", mode="w+", shape=4),
    }[kind]()
    loader = Loader(dataset, 4, num_workers=1, persistent_workers=True, cluster=SPREAD)
    with loader, pytest.warns(UserWarning, match="won't see later changes"):
        iter(loader)


def test_a_stream_splits_itself_by_the_trainers_rank_and_one_order_of_a_set(monkeypatch):
    class Split:
        def __iter__(self):
            info, names = loaderpool.get_worker_info(), list({f"file {number}" for number in range(40)})
            return iter(names[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])][info.id :: info.num_workers])

    names = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        names += Loader(Split(), None, num_workers=2, cluster=SPREAD)
    assert len(names) == len(set(names)) == 40


@contextlib.contextmanager
def as_rank(rank, world_size):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("place", [(0, 1), (2, 3)])
@pytest.mark.sweep(4)
def test_a_stream_that_asks_torch_distributed_reads_only_its_ranks_share(kind, place):
    class Split(IterableDataset):
        def __iter__(self):
            dist, info = torch.distributed, torch.utils.data.get_worker_info()
            share = range(30)[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else range(99)
            return iter(share[info.id :: info.num_workers])

    with as_rank(*place):
        assert list(kind(Split(), None, num_workers=2, cluster=SPREAD)) == list(range(place[0], 30, place[1]))


@pytest.mark.parametrize("stream", [AtImport, WhenUnpickled])
@pytest.mark.slow
def test_the_rank_is_there_before_the_dataset_is(stream):
    with as_rank(2, 3):
        assert list(Loader(stream(), None, num_workers=1, cluster=SPREAD)) == list(range(2, 30, 3))


@pytest.mark.slow
def test_a_worker_has_no_rank_variable_that_is_only_its_nodes(nodes, monkeypatch):
    names = "RANK", "WORLD_SIZE", "SLURM_PROCID", "LOCAL_RANK", "NODES_OWN", "SLURM_NODEID"
    with monkeypatch.context() as launched:
        for name in names:
            launched.setenv(name, "1")
        node = nodes.add_node(1, resources={"pod": 1})
    monkeypatch.setenv("SLURM_PROCID", "7")
    cluster = RayCluster(resources={"pod": 1}, runtime_env={"env_vars": {"LOCAL_RANK": "5"}})
    dataset = Made(6, lambda index: os.environ.get(names[index]))
    with as_rank(2, 3):
        seen = list(Loader(dataset, None, seed=0, shard=(0, 1), num_workers=1, cluster=cluster))
    nodes.remove_node(node)
    assert eventually(lambda: ray.cluster_resources()["CPU"] == CPUS, 60)
    assert seen == [None, None, "7", "5", "1", None]


def test_batches_go_on_to_a_device():
    loader = DataLoader(TensorDataset(torch.ones(9, 3)), 4, True, num_workers=1, device="meta", cluster=SPREAD)
    assert [(rows.device.type, len(rows)) for (rows,) in loader] == [("meta", 4), ("meta", 4), ("meta", 1)]
    assert "TensorDataset" in loader.stats().shortcut


def test_the_dataset_is_told_its_epoch():
    with Loader(Seasons(2), 2, num_workers=1, persistent_workers=True, cluster=SPREAD) as loader:
        for epoch in 4, 9:
            loader.set_epoch(epoch)
            assert [batch.tolist() for batch in loader] == [[epoch, epoch]]


@pytest.mark.parametrize("dataset", [Made(60, noisy), Stream(60)], ids=["map", "stream"])
@pytest.mark.sweep(2)
def test_a_state_moves_to_the_cluster_and_back(dataset):
    def make(cluster):
        return Loader(dataset, 4, isinstance(dataset, Made), seed=1, num_workers=2, cluster=cluster)

    batches, state = [], {}
    for cluster, count in (None, 3), (SPREAD, 4), (None, None):
        with make(cluster) as loader:
            loader.load_state_dict(state)
            batches += islice(loader, count)
            state = json.loads(json.dumps(loader.state_dict()))
    assert_same(batches, list(make(None)))


def test_kept_batches_are_writable_and_hold_nothing_in_the_store():
    with Loader(Made(4800, image), 48, num_workers=2, cluster=SPREAD, persistent_workers=True) as loader:
        kept = list(loader)  # more than the store has room for
        assert eventually(lambda: stored_bytes() < 1 << 20, 20)
    assert [label for batch in kept for label in check_images(batch)] == list(range(4800))
    kept[0][0][:] = -1
    assert kept[0][0].ctypes.data % 64 == 0 and check_images(kept[1])


def test_the_workers_of_a_node_share_one_copy_of_the_dataset():
    pids, files, sizes, own, totals = zip(*Loader(Large(), None, num_workers=4, cluster=SPREAD))
    assert (len(set(pids)), len(set(files)), set(sizes)) == (4, 2, {128}) and max(own) < 60
    assert totals.count((72 << 20) - 1) == 4


def test_classes_of_the_main_module_go_there_and_come_back(nodes, run):
    run(
        f"""
        import collections, dataclasses, functools, ray
        from loaderpool import Loader, SharedList
        from loaderpool.ray import RayCluster

        @dataclasses.dataclass
        class Record:
            size: int

        class Unreadable(Exception):
            pass

        Pair = collections.namedtuple("Pair", "record twice")

        @functools.cache
        def twice(number):
            return number and twice(number - 1) + 2

        class Records:
            def __init__(self, records):
                self.records = SharedList(records)
            def __len__(self):
                return 3
            def __getitem__(self, index):
                if index == 2:
                    raise Unreadable
                return Pair(self.records[index], twice(index))

        dataset = Records(map(Record, range(3)))
        ray.init("{nodes.address}", _node_ip_address="127.0.0.1")
        batches = iter(Loader(dataset, 2, num_workers=1, collate_fn=list, cluster=RayCluster()))
        assert (first := next(batches)) == [(Record(0), 0), (Record(1), 2)] and type(first[0]) is Pair
        try:
            next(batches)
        except Unreadable:
            pass
        else:
            raise AssertionError
        """,
        quiet=False,
    )


@pytest.mark.slow
def test_the_example_and_the_manual(nodes, run):
    env = {"RAY_ADDRESS": nodes.address}
    assert "the same batches" in run((ROOT / "examples/cluster.py").read_text(), quiet=False, env=env)
    recipe = snippets("docs/cluster.md")[0]
    setting = "import torch\ndataset, steps = torch.arange(1000), []\ntrain_step = steps.append\n"
    small = recipe.replace("num_workers=64", "num_workers=1")
    assert run(f"{setting}{small}\nprint(len(steps))", quiet=False, env=env).split()[-1] == "40"
