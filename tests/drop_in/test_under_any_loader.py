"""`install`, `python -m loaderpool`, `adopt`, and `shard` on DataLoader."""

import copy
import gc
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.utils.data as stock
from launching import LOOPBACK, torchrun
from support import Made, assert_same, descendants, eventually, flat
from torchdata.stateful_dataloader import StatefulDataLoader

import loaderpool
from loaderpool.torch import DataLoader, adopt, install, uninstall


def witness(index):
    return index, torch.rand(()), loaderpool.get_worker_info() is not None


def on_our_engine(batches):
    return all(batch[2].all() for batch in batches)


class Theirs(stock.DataLoader):
    """Another library's, with attributes whose names we also use."""

    def __init__(self, dataset, batch_size=2, sampler=None, **options):
        self.seed = self.shard = self.last_batch = "theirs"
        super().__init__(dataset, batch_size, sampler=sampler, **options)

    def __iter__(self):
        return ([*batch, "wrapped"] for batch in super().__iter__())


@pytest.fixture
def installed():
    install(), install()
    yield
    uninstall()


@pytest.mark.parametrize("kind", [stock.DataLoader, Theirs])
@pytest.mark.parametrize("persistent", [False, True])
def test_installed_loaders_give_torchs_batches_on_our_engine(kind, persistent):
    def run():
        torch.manual_seed(0)
        loader = kind(Made(9, witness), 2, shuffle=True, num_workers=2, persistent_workers=persistent)
        return [batch for _ in range(2) for batch in loader], torch.rand(1)

    install()
    try:
        ours, our_draw = run()
    finally:
        uninstall()
    theirs, their_draw = run()
    assert on_our_engine(ours) and not any(batch[2].any() for batch in theirs) and our_draw == their_draw
    assert_same([batch[:2] for batch in ours], [batch[:2] for batch in theirs])


def test_an_installed_loader_follows_assignments_can_be_copied_and_ends_when_dropped(installed):
    before, loader = descendants(), stock.DataLoader(Made(4, witness), 2)
    list(loader)
    assert b"loaderpool." not in pickle.dumps(loader)  # it names no module of ours
    loader.num_workers, loader.collate_fn = 1, len
    assert list(loader) == list(copy.deepcopy(loader)) == [2, 2] and not hasattr(loader, "state_dict")
    gc.disable()
    try:
        list(stock.DataLoader(Made(4), num_workers=1, persistent_workers=True))
        assert eventually(lambda: descendants() == before, 5)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: stock.DataLoader(stock.datapipes.iter.IterableWrapper(range(3))), "DataPipe"),
        (lambda: stock.DataLoader(range(3), num_workers=1, prefetch_factor=10**5), "prefetch_factor"),
        (lambda: StatefulDataLoader(range(3)), "iterator of its own"),
    ],
)
def test_what_cannot_be_served_runs_as_ever_with_one_warning(installed, make, text):
    loader = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert flat(loader) == flat(loader) == [0, 1, 2]
    assert sum(text in str(each.message) for each in caught) == 1


PROGRAM = """
    import os, sys
    assert not {"numpy", "torch"} & set(sys.modules)
    %s
    import torch

    class Data:
        def __len__(self): return 4
        def __getitem__(self, index): return sys.modules["loaderpool"].get_worker_info() is not None

    def check(*_):
        batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
        assert all(batches)
        print("passed", sys.argv[1:], flush=True)

    if __name__ == "__main__":
        %s
"""


@pytest.mark.parametrize("first", ["", "import loaderpool.torch", "import loaderpool"])
@pytest.mark.sweep(3)
def test_the_command_runs_a_program_as_python_would(start, first, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.hidden_ran = True")
    main = (
        "check(); assert sys.hidden_ran and sys.flags.dont_write_bytecode and sys.path[0] == os.getcwd(); sys.exit(3)"
    )
    launcher = sys.executable, "-B", "-m", "loaderpool", "--stats"
    script = start(PROGRAM % (first, main), "--stats", "-m", launcher=launcher, env={"PYTHONPATH": str(tmp_path)})
    script.finish(code=3, quiet=False)
    assert script.output == "passed ['--stats', '-m']\n"
    assert script.errors.count("DataLoader(<Data>), in process") == 1 and "4 (4 samples" in script.errors
    assert "No loader ran" not in script.errors


def test_the_command_reaches_the_ranks_of_torchrun(run):
    launcher = sys.executable, "-m", "loaderpool", *torchrun()[1:]
    assert run(PROGRAM % ("", "check()"), launcher=launcher, env=LOOPBACK, quiet=False).count("passed") == 2


def test_install_reaches_spawned_ranks(run):
    main = "from loaderpool.torch import install; install(); torch.multiprocessing.spawn(check)"
    assert run(PROGRAM % ("", main)).count("passed") == 1


@pytest.mark.parametrize("arguments", [[], ["--stats"], ["--what"], ["-m"]])
def test_the_command_explains_itself(arguments):
    result = subprocess.run([sys.executable, "-m", "loaderpool", *arguments], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("usage:")


@pytest.mark.parametrize("kind", [stock.DataLoader, Theirs, DataLoader])
def test_an_adopted_loader_keeps_its_class_and_gains_our_options(kind):
    original = kind(Made(9, witness), 2, shuffle=True, num_workers=2)
    attributes, adopted = dict(vars(original)), adopt(original, seed=5, max_skips=1)
    assert isinstance(adopted, kind) and isinstance(adopted, DataLoader) and vars(original) == attributes
    expected = list(DataLoader(Made(9, witness), 2, True, num_workers=1, seed=5))
    twin, first = pickle.loads(pickle.dumps(adopted)), next(iter(adopted))
    twin.load_state_dict(adopted.state_dict())
    batches = [first, *twin]
    assert_same([batch[:3] for batch in batches], expected)
    if kind is Theirs:
        assert batches[1][3] == "wrapped" and adopted.shard == adopted.last_batch == "theirs"
        rebuilt = type(adopted)(adopted.dataset, sampler=[3, 4])  # as Lightning does
        assert (rebuilt.seed, rebuilt.max_skips) == (5, 1) and next(iter(rebuilt))[0].tolist() == [3, 4]


def test_without_a_seed_an_adopted_loader_gives_its_own_batches():
    def run(wrap):
        torch.manual_seed(0)
        sampler = stock.WeightedRandomSampler([1, 2, 3], 8)
        return [batch[:2] for batch in wrap(Theirs(Made(3, witness), sampler=sampler, num_workers=1))]

    assert_same(run(adopt), run(lambda loader: loader))


def test_adopt_refuses_what_it_does_not_know():
    with pytest.raises(TypeError, match="adopt the one inside"):
        adopt([1, 2])
    with pytest.raises(TypeError, match="max_skip"):
        adopt(stock.DataLoader([1]), max_skip=1)


def test_a_class_that_lists_ours_after_theirs_runs_on_our_engine():
    class Mine(Theirs, DataLoader):
        pass

    loader = Mine(Made(4, witness), num_workers=1, max_skips=1)
    assert on_our_engine(loader) and loader.stats().batches == 2 and loader.shard == "theirs"


def test_a_subclass_that_bypasses_our_engine_is_told_so():
    class Bypassing(stock.DataLoader):
        def _get_iterator(self):
            return stock.dataloader._SingleProcessDataLoaderIter(self)

    loader = adopt(Bypassing(range(3)), seed=0)
    with pytest.warns(UserWarning, match="Bypassing makes an iterator of its own") as caught:
        assert flat(loader) == flat(loader) == [0, 1, 2]
    assert len(caught) == 1


def test_another_warning_does_not_hide_that_an_installed_loader_is_bypassed(installed):
    loader = stock.DataLoader(range(3))
    assert flat(loader) == [0, 1, 2]
    with pytest.warns(UserWarning, match="Something else"):
        loader._loaderpool.kept.warn_once("Something else.")
    with pytest.warns(UserWarning, match="DataLoader makes an iterator of its own"):
        assert flat(stock.dataloader._SingleProcessDataLoaderIter(loader)) == [0, 1, 2]


@pytest.mark.parametrize("batch_size", [None, 3])
def test_shards_are_loaders_and_resume_on_another_number_of_ranks(batch_size):
    def ranks(kind, count):
        return [kind(range(48), batch_size, True, seed=1, shard=[rank, count]) for rank in range(count)]

    def indices(loader):
        return [int(index) for batch in loader for index in torch.as_tensor(batch).flatten()]

    assert list(map(indices, ranks(DataLoader, 2))) == list(map(indices, ranks(loaderpool.Loader, 2)))
    two, three = ranks(DataLoader, 2), ranks(DataLoader, 3)
    assert len(two[0]) == 24 // (batch_size or 1) and two[1].shard == (1, 2)
    seen = [index for iterator in map(iter, two) for index in indices([next(iterator) for _ in range(3)])]
    for loader in three:
        loader.load_state_dict(two[0].state_dict())
        seen += indices(loader)
    assert sorted(seen) == list(range(48))


@pytest.mark.parametrize(
    "options, text",
    [
        ({}, "needs a seed"),
        ({"seed": 0, "sampler": stock.DistributedSampler(range(9), 2, 0)}, "a second time"),
        (
            {"seed": 0, "batch_sampler": stock.BatchSampler(stock.DistributedSampler(range(9), 2, 0), 2, False)},
            "second",
        ),
    ],
)
def test_shard_is_refused_where_it_would_be_wrong(options, text):
    with pytest.raises(ValueError, match=text):
        DataLoader(range(9), shard=(0, 2), **options)


def test_auto_asks_torch_distributed_first(run):
    source = """
        import os, torch.distributed as dist
        from launching import end_rank
        from loaderpool.torch import DataLoader
        dist.init_process_group("gloo")
        os.environ["RANK"] = os.environ["WORLD_SIZE"] = "7"
        loader, parts = DataLoader(range(7), 2, True, seed=0, shard="auto"), [None, None]
        dist.all_gather_object(parts, [int(index) for batch in loader for index in batch])
        assert sorted(sum(parts, [])) == list(range(7)) and len(loader) == 2
        print("passed")
        end_rank()
    """
    assert run(source, launcher=torchrun(), env=LOOPBACK, quiet=False).count("passed") == 2
