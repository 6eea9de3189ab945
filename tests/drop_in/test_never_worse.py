"""What torch's loader delivers, ours delivers."""

import inspect
import itertools
import multiprocessing
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.utils.data as stock
from support import METHODS, Made, alive, fields_of, flat

from loaderpool._options import Options
from loaderpool.torch import DataLoader

WORKERS = pytest.mark.parametrize("workers", [0, 1])


@WORKERS
def test_a_view_that_is_smaller_than_its_elements_keeps_its_strides(workers):
    def collate(_):
        tail = torch.arange(9000.0)[1000:]
        return (
            torch.ones(64, 64).tril().expand(8, 16, 64, 64),
            tail.unfold(0, 512, 1),
            tail[:3].requires_grad_().expand(2, 3).detach(),
        )

    (batch,) = DataLoader(range(8), 8, collate_fn=collate, num_workers=workers)
    for ours, theirs in zip(batch, collate(None)):
        assert (
            ours.stride() == theirs.stride() and torch.equal(ours, theirs) and ours.untyped_storage().nbytes() <= 36_000
        )


def with_table(table, private, rows):
    return torch.tensor(rows), table[2:], private


@pytest.mark.parametrize("options", [{}, *({"num_workers": 1, "multiprocessing_context": m} for m in METHODS[:2])])
def test_a_tensor_that_the_user_shared_arrives_as_that_memory(options):
    table, private = torch.zeros(6).share_memory_(), torch.zeros(6)
    loader = DataLoader(range(4), collate_fn=partial(with_table, table, private), **options)
    for _ in range(2):
        for rows, view, copy in loader:
            view[rows] += 1
            copy += 1
    assert table.tolist() == [0, 0, 2, 2, 2, 2] and not private.any()


def test_a_shared_tensor_arrives_under_the_file_system_strategy(run):
    source = """
        import torch
        from loaderpool.torch import DataLoader
        torch.multiprocessing.set_sharing_strategy("file_system")
        table = torch.zeros(4).share_memory_()
        for rows, same in DataLoader(range(4), collate_fn=lambda rows: (rows, table), num_workers=1):
            same[rows] = 1
        assert table.all()
    """
    run(source)


@WORKERS
def test_batches_follow_a_change_of_the_batch_size_in_mid_epoch_and_resume(workers):
    def ramp(loader, stop=None):
        seen = []
        for batch in itertools.islice(loader, stop):
            seen.append(batch.tolist())
            loader.batch_sampler.batch_size = 8 if len(seen) >= 3 else 2
        return seen

    make = partial(DataLoader, range(60), 2, num_workers=workers)
    assert ramp(make()) == ramp(stock.DataLoader(range(60), 2, num_workers=workers))
    loader, resumed = make(), make()
    head = ramp(loader, 7)
    resumed.load_state_dict(loader.state_dict())
    assert [*itertools.chain(*head), *flat(resumed)] == list(range(60))


def test_loaders_work_in_joblibs_workers_and_with_its_context(run):
    run("""
        import joblib
        from joblib.externals.loky.backend.context import get_context
        from loaderpool import Loader

        class Local(list):
            pass

        def trial(context):
            return sum(int(b.sum()) for b in Loader(Local(range(8)), 2, num_workers=1, multiprocessing_context=context))

        if __name__ == "__main__":
            assert joblib.Parallel(2)(map(joblib.delayed(trial), [None, "fork"])) == [28, 28]
            assert trial(get_context("loky")) == 28
    """)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_threads_may_watch_a_worker_while_it_is_ended(method):
    def watch(worker):
        deadline = time.monotonic() + 10
        while (worker.is_alive() or worker.exitcode is None) and time.monotonic() < deadline:
            pass
        return {(worker.is_alive(), worker.exitcode) for _ in range(100)}

    for _ in range(60 if method == "fork" else 2):
        loader = DataLoader(range(9), num_workers=1, multiprocessing_context=method)
        iterator = iter(loader)
        (worker,) = iterator._workers
        with ThreadPoolExecutor(2) as threads:
            seen = threads.map(watch, [worker] * 2)
            worker.kill()
            loader.close()
        assert list(seen) == [{(False, -signal.SIGKILL)}] * 2


def test_subclasses_can_clean_up_through_the_iterators_workers():
    iterator = iter(DataLoader(Made(9), num_workers=2))
    next(iterator), next(iterator)
    for worker in iterator._workers:
        assert worker.is_alive() and alive(worker.pid)
        worker.terminate(), worker.join()
        assert not worker.is_alive() and worker.exitcode == 0
    assert len(iterator._workers) == 2
    iterator._shutdown_workers()


@pytest.mark.parametrize("shuffle", [None, True, False])
def test_a_datapipe_runs_on_torchs_iterator_with_one_warning(shuffle):
    def run(kind):
        torch.manual_seed(0)
        pipe = stock.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        loader = kind(pipe, 2, shuffle, num_workers=2)
        return loader, flat(loader) + flat(loader)

    with pytest.warns(UserWarning) as caught:
        loader, ours = run(DataLoader)
    assert ours == run(stock.DataLoader)[1] and sum("torch's own iterator" in str(w.message) for w in caught) == 1
    assert loader.state_dict() == {}
    with pytest.raises(ValueError, match="can't resume"):
        loader.load_state_dict(DataLoader(Made(1)).state_dict())


def test_a_context_that_makes_threads_is_left_to_torch(monkeypatch):
    context = type("Threads", (multiprocessing.context.SpawnContext,), {"Process": threading.Thread})()
    monkeypatch.setattr(stock.DataLoader, "_get_iterator", lambda self: (batch for batch in ["torch's"]))
    with pytest.warns(UserWarning, match="makes threads"):
        assert list(DataLoader(Made(4), num_workers=1, multiprocessing_context=context)) == ["torch's"]


@WORKERS
def test_an_explanation_never_hides_the_error(workers):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(RuntimeError, match="not currently supported by the default collate_fn"):
        list(DataLoader([nested], num_workers=workers))


@pytest.mark.parametrize(("size", "batch_size"), [(40, 4), (32, 8)])
def test_in_stock_mode_a_state_of_other_sizes_starts_its_epoch_anew(size, batch_size):
    loader, other = DataLoader(range(32), 4, True), DataLoader(range(size), batch_size, True)
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert sorted(flat(other)) == list(range(size))
    next(iter(loader))
    with pytest.warns(UserWarning, match="epoch 1 starts anew"):
        other.load_state_dict(loader.state_dict())
    assert sorted(flat(other)) == list(range(size)) and fields_of(other)["epoch"] == 1


def test_keyed_epochs_after_a_break_depend_neither_on_workers_nor_on_the_clock():
    def second_epoch(workers):
        sampler = stock.RandomSampler(range(10**5), True, generator=torch.Generator().manual_seed(1))
        loader = DataLoader(range(10**5), 256, sampler=sampler, num_workers=workers, seed=0)
        next(iter(loader))
        return tuple(next(iter(loader)).tolist())

    assert len({second_epoch(workers) for workers in (0, 1, 2, 2, 2)}) == 1


def test_the_signature_has_each_option_with_its_default():
    parameters = inspect.signature(DataLoader).parameters
    assert {name: parameters[name].default for name in Options.names()} == vars(Options())
    ours = set(parameters) - set(inspect.signature(stock.DataLoader).parameters)
    assert ours == {*Options.names(ours=True), "shard", "device", "cluster"}


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.sweep(2)
def test_a_buffer_that_a_worker_shares_itself_is_still_copied(strategy, run):
    run(f"""
        import functools, torch
        from loaderpool.torch import DataLoader
        from support import Made
        torch.multiprocessing.set_sharing_strategy("{strategy}")
        buffer = functools.cache(lambda: torch.zeros(1).share_memory_())
        for options in dict(batch_size=None), dict(batch_size=4, collate_fn=torch.cat):
            batches = list(DataLoader(Made(8, lambda i: buffer().fill_(i)), num_workers=1, **options))
            assert torch.cat(batches).tolist() == list(range(8))
    """)


def test_our_private_names_clash_with_none_of_a_subclasses():
    ours = set(dir(DataLoader([1], seed=0))) - set(dir(stock.DataLoader([1])))
    assert {name for name in ours if name.startswith("_") and not name.startswith("__")} == {
        "_is_accelerate_prepared",
        "_loaderpool",
    }
