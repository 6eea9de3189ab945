"""It never hangs, says why, and leaves nothing behind."""

import os
import pickle
import re
import resource
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray
from nodes import CPUS, workers
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import (
    At,
    Made,
    assert_same,
    eventually,
    fail,
    flat,
    full_text,
    noisy,
    segfault,
    stuck_in_c,
    wait_for_file,
    wait_until,
)

from loaderpool import Loader, WorkerDiedError, WorkerTimeoutError
from loaderpool._protocol import Outcome
from loaderpool.ray import RayCluster, _room
from loaderpool.ray._actor import Actor

NODE = r"node [0-9a-f]{8} at \S+"


def remote(dataset, workers=1, cluster=None, **options):
    return Loader(dataset, 4, seed=0, num_workers=workers, cluster=cluster or RayCluster(), **options)


def started(loader):
    """So that a short timeout needn't cover the start."""
    loader.persistent_workers = True
    next(iter(loader))
    return loader


def kill_actor():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


def crash_after(path):
    wait_for_file(path)
    segfault()


def test_an_error_names_its_sample_and_node_and_spoils_only_its_batch():
    batches = iter(remote(Made(8, At(2, fail))))
    with pytest.raises(ValueError, match="corrupt file") as caught:
        next(batches)
    assert re.search(f"sample 2.*\nThe worker runs on {NODE}", full_text(caught.value))
    assert flat(batches) == [4, 5, 6, 7]


def test_a_crash_names_its_sample_and_node():
    message = rf"\(pid \d+ on {NODE}\) is killed by signal SIGSEGV while loading sample 6"
    with pytest.raises(WorkerDiedError, match=message) as caught:
        list(remote(Made(16, At(6, segfault))))
    assert (caught.value.index, caught.value.signal) == (6, signal.SIGSEGV) and "in segfault" in str(caught.value)


def test_a_timeout_names_its_sample_and_node():
    loader = started(remote(Made(64, At(60, stuck_in_c))))
    loader.timeout = 2
    with pytest.raises(WorkerTimeoutError, match=rf"on {NODE}\) is stuck while loading sample 60") as caught:
        list(loader)
    assert "in stuck_in_c" in caught.value.stack


@pytest.mark.slow
def test_a_lost_actor_names_its_batch_and_node():
    with pytest.raises(WorkerDiedError, match=rf"{NODE}\) was lost before it had delivered the batch of samples \[0, "):
        list(remote(Made(16, At(1, kill_actor))))


@pytest.mark.parametrize("action", [segfault, kill_actor])
def test_a_lost_worker_is_replaced(action, tmp_path):
    loader = remote(Made(60, At(30, action, tmp_path / "once", noisy)), 2, max_restarts=1)
    assert_same(list(loader), list(Loader(Made(60, noisy), 4, seed=0)))
    assert loader.stats().restarts == 1


@pytest.fixture
def break_after_a_crash(tmp_path, relayed):
    """Gives a loader whose first epoch was left when only the pinning thread had heard of its worker's end."""

    def make(**options):
        dataset = Made(8, At(7, partial(crash_after, tmp_path / "now"), tmp_path / "once"))
        loader = remote(dataset, pin_memory=True, persistent_workers=True, max_restarts=1, **options)
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1, 2, 3]
        (tmp_path / "now").touch()
        wait_until(lambda: relayed.outcomes & {Outcome.DIED, Outcome.BROKEN})
        return loader

    return make


@pytest.mark.parametrize(("overlap_epochs", "epoch"), [(False, 1), (True, 1), (True, 2)])
@pytest.mark.sweep(3)
def test_a_death_just_before_a_break_is_not_forgotten(overlap_epochs, epoch, break_after_a_crash):
    with break_after_a_crash(overlap_epochs=overlap_epochs) as loader:
        loader.set_epoch(epoch)
        assert flat(loader) == list(range(8)) and loader.stats().restarts == 1


@pytest.mark.slow
def test_an_actors_error_just_before_a_break_is_not_forgotten(break_after_a_crash, monkeypatch):
    await_exit = Actor._await_exit

    async def failing(actor):
        await await_exit(actor)
        raise OSError("of the host")

    monkeypatch.setattr(Actor, "_await_exit", failing)
    with break_after_a_crash() as loader, pytest.raises(OSError, match="of the host"):
        list(loader)


@pytest.mark.parametrize("action", [segfault, kill_actor])
@pytest.mark.slow
def test_cheap_batches_share_calls_and_a_lost_bundle_is_made_again(action, tmp_path, monkeypatch):
    sizes, ask = [], Actor._ask

    def counting(actor, method, *arguments):
        sizes.extend([len(arguments[1])] if method == "relay" else [])
        return ask(actor, method, *arguments)

    monkeypatch.setattr(Actor, "_ask", counting)
    loader = remote(Made(4000, At(2999, action, tmp_path / "once", noisy)), 2, max_restarts=1)
    assert_same(list(loader), list(Loader(Made(4000, noisy), 4, seed=0)))
    assert loader.stats().restarts == 1 and len(sizes) < 500 and max(sizes) <= 32


@pytest.mark.slow
def test_a_sample_that_always_crashes_is_skipped():
    loader = remote(Made(12, At(5, segfault)), max_restarts=2, max_skips=1)
    assert flat(loader) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]


@pytest.mark.slow
def test_an_actor_that_stops_answering_times_out_and_is_replaced():
    with started(remote(Made(400, lambda index: (index, os.getppid())), max_restarts=1)) as loader:
        loader.timeout = 12
        batches = iter(loader)
        os.kill(frozen := int(next(batches)[1][0]), signal.SIGSTOP)
        try:
            assert flat(indices for indices, _ in batches) == list(range(4, 400)) and loader.stats().restarts == 1
        finally:
            if frozen in workers():
                os.kill(frozen, signal.SIGCONT)


def slow_noise(index):
    time.sleep(0.01)
    return noisy(index)


@pytest.mark.slow
def test_a_whole_node_is_lost_in_mid_epoch_and_that_is_one_restart(nodes, caplog):
    doomed = nodes.add_node(2, resources={"disk": 2})
    loader = remote(Made(400, slow_noise), 2, RayCluster(resources={"disk": 1}), max_restarts=1)
    batches = iter(loader)
    delivered = [next(batches) for _ in range(10)]
    spare = nodes.add_node(2, resources={"disk": 2})
    nodes.remove_node(doomed)
    assert_same([*delivered, *batches], list(Loader(Made(400, noisy), 4, seed=0)))
    assert loader.stats().restarts == 1 and caplog.text.count(f"on node {doomed.node_id[:8]} at") == 2
    nodes.remove_node(spare)
    assert eventually(lambda: ray.cluster_resources()["CPU"] == CPUS, 60)


def test_a_cluster_that_is_too_small_says_what_it_lacks(caplog):
    lack = "room for 0 of 2 workers: each needs 1 CPU, 1 tape on one node, and its . nodes have . CPU, 0 tape in all"
    with pytest.raises(WorkerTimeoutError, match=f"not started.*{lack}"):
        list(remote(range(8), 2, RayCluster(resources={"tape": 1}), timeout=3))
    assert len(re.findall(lack, caplog.text)) == 1


@pytest.mark.slow
def test_a_wait_for_room_that_other_work_holds_is_logged_and_ends_with_it(caplog, monkeypatch):
    whole = RayCluster(num_cpus=CPUS // 2)
    other = started(remote(range(8), 2, whole))
    list(other)
    monkeypatch.setattr(_room, "_PATIENCE", 2)
    batches = iter(remote(range(8), 1, whole))
    assert eventually(lambda: "each needs 2 CPU, and 0 CPU is free" in caplog.text, 30)
    other.close()
    assert flat(batches) == list(range(8))


def test_a_module_that_a_node_lacks(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def make(index): return index")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="only_here") as caught:
        list(remote(Made(8, __import__("only_here").make)))
    assert re.search(f"Every node needs the modules.*\nThe worker runs on {NODE}", full_text(caught.value))


@pytest.mark.parametrize(
    ("source", "found"),
    [("types.SimpleNamespace(__version__='0.0.7')", "loaderpool 0.0.7"), ("None", "no loaderpool .*ModuleNotFound")],
)
def test_another_loaderpool_or_none_on_a_node(source, found, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys, types; sys.modules['loaderpool'] = {source}")
    with pytest.raises(ImportError, match=f"This process has loaderpool .*, but {NODE} has {found}"):
        list(remote(range(8), 1, RayCluster(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})))


@pytest.mark.slow
def test_an_actor_that_cannot_map_a_batch_says_so():
    def starve_actor(index):
        pages = int(Path(f"/proc/{os.getppid()}/statm").read_text().split()[0])
        resource.prlimit(os.getppid(), resource.RLIMIT_AS, (pages * resource.getpagesize() + (100 << 20), -1))
        return np.zeros(64 << 20, np.uint8)

    with pytest.raises((OSError, MemoryError)) as caught:
        list(remote(Made(4, starve_actor)))
    assert re.search(f"This happened on {NODE}", full_text(caught.value))


def test_options_that_can_never_be_met_use_up_no_restarts():
    nowhere = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)
    loader = remote(range(8), 1, RayCluster(scheduling_strategy=nowhere), max_restarts=3)
    with pytest.raises(RuntimeError, match="Ray can't start a worker with this RayCluster's options"):
        list(loader)
    assert loader.stats().restarts == 0


def test_what_cannot_be_sent_is_named():
    dataset = Made(8)
    dataset.guard = threading.Lock()
    with pytest.raises(pickle.PicklingError, match="which a cluster needs. The cause is dataset.guard"):
        iter(remote(dataset))


@pytest.mark.parametrize("how", ["close", "drop", "end"])
@pytest.mark.sweep(3)
def test_actors_end_with_the_iterator_and_a_running_sample_finishes(how, tmp_path):
    def write():
        (tmp_path / "begun").touch()
        wait_for_file(tmp_path / "ending")
        time.sleep(1)
        (tmp_path / "done").touch()

    batches = iter(loader := remote(Made(8, At(4, write))))
    assert eventually((tmp_path / "begun").exists, 60) and len(workers()) == 2
    (tmp_path / "ending").touch()
    if how == "drop":
        del batches
    else:
        loader.close() if how == "close" else list(batches)
    assert (tmp_path / "done").exists() and eventually(lambda: not workers(), 10)


@pytest.mark.slow
def test_a_stuck_sample_is_stopped_and_logged(tmp_path, caplog):
    batches = iter(remote(Made(8, At(5, lambda: ((tmp_path / "begun").touch(), stuck_in_c())))))
    assert eventually((tmp_path / "begun").exists, 60)
    del batches
    assert re.search(rf"{NODE}\) was stopped while loading sample 5, because it didn't end", caplog.text)


TRAINER = """
    import os, signal, sys, ray
    from loaderpool import Loader
    from loaderpool.ray import RayCluster
    ray.init(sys.argv[1], _node_ip_address="127.0.0.1")
    batches = iter(Loader(range(10**6), num_workers=1, cluster=RayCluster()))
    next(batches)
"""


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("os.kill(os.getpid(), signal.SIGKILL)", -9)])
@pytest.mark.sweep(2)
def test_actors_end_with_the_trainer(ending, code, nodes, start):
    assert "Traceback" not in start(f"{TRAINER}    {ending}", nodes.address).finish(code, quiet=False).errors
    assert eventually(lambda: not workers(), 30)


def test_ending_the_connection_is_an_error_and_starts_no_new_cluster(nodes, start):
    script = start(f"{TRAINER}    ray.shutdown(); list(batches)", nodes.address).finish(1, quiet=False)
    assert "ConnectionError: ray.shutdown() was called" in script.errors and "Started a local" not in script.errors


def test_ctrl_c_during_a_look_at_a_slow_worker_leaves_the_iterator_usable(monkeypatch, tmp_path):
    def interrupted(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    dataset = Made(3, At(0, lambda: wait_for_file(tmp_path / "interrupted")))
    iterator = iter(Loader(dataset, None, num_workers=1, cluster=RayCluster()))
    monkeypatch.setattr("loaderpool.ray._pool.RayPool.inspect", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    (tmp_path / "interrupted").touch()
    assert list(iterator) == [0, 1, 2]
