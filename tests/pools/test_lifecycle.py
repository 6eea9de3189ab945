"""Faults around the loader: signals, exits, forks and limits."""

import collections
import itertools
import os
import random
import signal
import threading
import time

import pytest
from support import (
    METHODS,
    Made,
    alive,
    check_images,
    descendants,
    eventually,
    flat,
    image,
    stuck_in_c,
    stuck_in_python,
    wait_until_stuck,
    worker_pids,
)

from loaderpool import Loader
from loaderpool._native.memory import BUSY
from loaderpool._pools import WorkerProcess, shutdown

HEAD = """
import itertools, multiprocessing, os, resource, signal, sys, threading, time
import pytest
from loaderpool import Loader, WorkerDiedError
from support import *

shorten_grace()

def pid_then_stuck(index):
    return os.getpid() if index < 2 else stuck_in_c()

def stuck_workers(method="fork"):
    loader = Loader(Made(9, pid_then_stuck), None, num_workers=2, multiprocessing_context=method)
    iterator = iter(loader)
    pids = next(iterator), next(iterator)
    wait_until_stuck(*pids)
    return iterator, pids

if __name__ == "__main__":
"""


def program(body):
    return HEAD + body


@pytest.mark.parametrize("method", METHODS)
def test_workers_die_with_a_killed_trainer(method, start, tmp_path):
    script = start(
        program("""
        iterator, pids = stuck_workers(sys.argv[1])
        if not (child := os.fork()):  # which must not hold the lifelines open
            wait_for_file("checked")
            os._exit(0)
        print(*pids, flush=True)
        time.sleep(60)
        """),
        method,
    )
    pids = [int(pid) for pid in script.readline().split()]
    script.process.kill()
    assert eventually(lambda: not any(map(alive, pids)), 1)
    (tmp_path / "checked").touch()
    script.finish(code=-signal.SIGKILL)


def test_exit_ends_the_stuck_workers_of_several_loaders_within_one_grace(start):
    script = start(
        program("    kept = [stuck_workers() for _ in range(4)]; print(time.monotonic(), flush=True)").replace(
            "shorten_grace()", ""
        )
    ).finish(quiet=False)
    assert 5 < script.ended_at - float(script.output) < 7
    assert script.errors.count("was stopped while loading sample") == len(script.errors.splitlines()) == 8


def test_dropping_an_iterator_ends_even_workers_that_block_signals(short_grace):
    def deaf(index):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        stuck_in_c()

    before = descendants()
    iterator = iter(Loader(Made(9, deaf), num_workers=4))
    wait_until_stuck(*worker_pids(iterator))
    started = time.monotonic()
    del iterator
    assert time.monotonic() - started < 1 and eventually(lambda: descendants() == before, 5)


@pytest.mark.parametrize("method", METHODS)
def test_healthy_workers_flush_and_run_their_finalizers(method, run):
    source = """
        import atexit, multiprocessing.util, sys
        from loaderpool import Loader
        from support import At, Made, shorten_grace, stuck_in_python, wait_until_stuck, worker_pids
        shorten_grace(0.5)

        def init(worker):
            print("buffered")
            atexit.register(print, "atexit")
            multiprocessing.util.Finalize(None, print, ("finalizer",), exitpriority=0)

        if __name__ == "__main__":
            atexit.register(print, "main")
            dataset = Made(9, At(2, stuck_in_python))
            iterator = iter(Loader(dataset, num_workers=2, worker_init_fn=init, multiprocessing_context=sys.argv[1]))
            next(iterator), next(iterator)
            wait_until_stuck(worker_pids(iterator)[0])
    """
    assert sorted(run(source, method).split()) == sorted(["main", *["buffered", "atexit", "finalizer"] * 2])


def test_a_worker_that_its_loader_terminates_exits_with_zero(short_grace):
    iterator = iter(Loader(Made(2, lambda i: stuck_in_c() if i else stuck_in_python()), num_workers=2))
    workers = iterator._pipeline.pool.handles()
    wait_until_stuck(*worker_pids(iterator))
    del iterator
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_the_training_steps_traceback_stands_alone(start):
    source = program("""
        for batch in Loader(Made(99, image), num_workers=2, persistent_workers=True, pin_memory=True):
            raise ZeroDivisionError("in the step")
    """)
    errors = start(source).finish(code=1, quiet=False).errors
    assert errors.count("Traceback") == 1 and errors.endswith("ZeroDivisionError: in the step\n")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_shutdown_that_fails_half_way_still_ends_the_workers(failure, monkeypatch):
    def explode(*_):
        monkeypatch.undo()
        raise failure

    before = descendants()
    loader = Loader(Made(4, lambda i: i or stuck_in_c()), num_workers=2, persistent_workers=True)
    iter(loader)
    monkeypatch.setattr(shutdown, "wait_for_exit", explode)
    with pytest.raises(failure):
        loader.close()
    assert descendants() == before
    loader.dataset.make = int
    assert flat(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("fork", {}),
        ("fork", {"persistent_workers": True}),
        ("fork", {"persistent_workers": True, "pin_memory": True}),
        ("spawn", {}),
        ("forkserver", {}),
    ],
)
@pytest.mark.sweep(3)
def test_ctrl_c_at_any_moment_is_one_keyboard_interrupt(method, options, run):
    run(
        program(f"""
        import random
        loader = Loader(Made(40, image), 2, num_workers=2, multiprocessing_context="{method}", **{options})
        list(loader)
        rng, span = random.Random(0), 0.03 if "{method}" == "fork" else 0.3
        for _ in range(60 if "{method}" == "fork" else 8):
            timer = threading.Timer(rng.uniform(0.005, span), os.killpg, (0, signal.SIGINT))
            with pytest.raises(KeyboardInterrupt) as caught:
                timer.start()
                deadline = time.monotonic() + 10
                while time.monotonic() < deadline:
                    for batch in itertools.islice(loader, rng.choice([1, 99])):
                        check_images(batch)
            timer.join()
            assert caught.value.__context__ is None or not isinstance(caught.value.__context__, KeyboardInterrupt)
            del caught
            assert [label for batch in loader for label in check_images(batch)] == list(range(40))
        """)
    )


def test_an_iterator_interrupted_while_it_waits_goes_on(run):
    run(
        program("""
        make = At(0, lambda: wait_for_file("interrupted"), make=At(3, Path("last").touch))
        iterator = iter(Loader(Made(4, make), num_workers=2))
        wait_until(lambda: os.path.exists("last") and is_asleep(worker_pids(iterator)[1]))  # no more will arrive
        once_polling(os.killpg, 0, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
        Path("interrupted").touch()
        assert flat(iterator) == [0, 1, 2, 3]
        """)
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("late", [False, True])
def test_signals_that_the_trainer_handles_spare_the_workers(method, late, run):
    output = run(
        program(f"""
        numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
        def install():
            for number in numbers:
                signal.signal(number, lambda *_: os.write(1, b"handled "))
        {late} or install()
        iterator = iter(Loader(Made(50), num_workers=2, multiprocessing_context="{method}"))
        seen = flat(itertools.islice(iterator, 4))
        install()
        for number in numbers:
            os.killpg(0, number)
        for pid in worker_pids(iterator):
            wait_until(lambda: "ShdPnd:\\t0000000000000000" in Path(f"/proc/{{pid}}/status").read_text())
        assert seen + flat(iterator) == list(range(50))
        assert flat(Loader(Made(2), num_workers=1, multiprocessing_context="{method}")) == [0, 1]
        """),
        # multiprocessing's own resource tracker doesn't survive SIGUSR1, and says so when it is restarted.
        env={"PYTHONWARNINGS": "ignore:resource_tracker,ignore:This process (pid="},
    )
    assert output.split() == ["handled"] * 4


def test_a_signal_that_the_trainer_does_not_handle_kills_a_worker(run):
    run(
        program("""
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
            signal.signal(number, signal.SIG_DFL)
            iterator, pids = stuck_workers()
            os.kill(pids[1], number)
            with pytest.raises(WorkerDiedError, match=number.name) as caught:
                next(iterator)
            assert (caught.value.pid, caught.value.signal, caught.value.index) == (pids[1], number, 3)
        """)
    )


@pytest.mark.fork
def test_a_storm_of_signals_interrupts_nothing(run):
    run(
        program("""
        def storm(worker=None):
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        storm()
        for _ in range(5):
            loader = Loader(Made(400, image), 2, num_workers=2, worker_init_fn=storm, timeout=20)
            assert [label for batch in loader for label in check_images(batch)] == list(range(400))
        signal.setitimer(signal.ITIMER_REAL, 0)
        """)
    )


@pytest.mark.fork
def test_ctrl_z_is_no_timeout(start, tmp_path):
    script = start(
        program("""
        def slow():
            print("waiting", flush=True)
            wait_for_file("continued")
            time.sleep(0.3)  # in which a loop that counted the pause would time out
        assert flat(Loader(Made(3, At(1, slow)), num_workers=1, timeout=1)) == [0, 1, 2]
        """)
    )
    script.readline()
    os.killpg(script.process.pid, signal.SIGSTOP)
    time.sleep(1.5)
    (tmp_path / "continued").touch()
    os.killpg(script.process.pid, signal.SIGCONT)
    script.finish()


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_fork_of_the_trainer_leaves_the_workers_alone(method, run):
    run(
        program(f"""
        loader = Loader(Made(40, image), 2, num_workers=2, persistent_workers=True, multiprocessing_context="{method}")
        iterator = iter(loader)
        seen = check_images(next(iterator))
        if not (child := os.fork()):
            with pytest.raises(RuntimeError, match="forked from"):
                next(iterator)
            assert [label for batch in loader for label in check_images(batch)] == list(range(40))
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert seen + [label for batch in iterator for label in check_images(batch)] == list(range(40))
        """)
    )


def test_a_dataset_may_start_processes(run):
    run(
        program("""
        import subprocess
        def busy(index):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                index = pool.apply(abs, (-index,))
            if not (child := os.fork()):
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            status = subprocess.run(["cat", "/proc/self/status"], capture_output=True, text=True).stdout
            assert "SigBlk:\\t0000000000000000" in status and not int(status.split("SigIgn:")[1].split()[0], 16) & 2
            return index
        assert flat(Loader(Made(6, busy), 2, num_workers=2, multiprocessing_context="fork")) == list(range(6))
        """)
    )


def test_a_loader_in_a_multiprocessing_child_ends_with_it(run):
    run(
        program("""
        kept = []
        child = multiprocessing.get_context("fork").Process(target=lambda: kept.append(stuck_workers()))
        child.start()
        child.join(10)
        assert child.exitcode == 0
        """)
    )


def test_a_daemon_thread_that_waits_at_exit_says_nothing(run):
    run(
        program("""
        (thread := threading.Thread(target=list, args=(stuck_workers()[0],), daemon=True)).start()
        wait_until(lambda: is_polling(thread))
        """)
    )


def test_hundreds_of_early_breaks_give_no_stale_batch_and_lose_no_slab():
    rng, options = random.Random(0), {"num_workers": 2, "persistent_workers": True, "shuffle": True}
    with Loader(Made(40, image), 2, **options) as train, Loader(Made(30, image), 3, **options) as valid:
        for _ in range(300):
            for loader in train, valid:
                labels = [check_images(batch) for batch in itertools.islice(loader, rng.randint(1, 4))]
                assert labels == list(loader.batch_sampler)[: len(labels)]
        for loader in train, valid:
            assert sum(map(len, map(check_images, loader))) == len(loader.dataset)
            states = [slab.state for each in loader._iterator._pipeline.pool._slabs for slab, _ in each.slabs.values()]
            assert states and BUSY not in states


def test_few_descriptors_suffice_for_many_kept_batches(run):
    run(
        program("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
        loader = Loader(Made(1500, image), num_workers=4)
        for _ in range(2):
            assert [label for batch in list(loader) for label in check_images(batch)] == list(range(1500))
        import types  # pinning leaves what is inside such an object where it is
        boxed = Loader(Made(1500, lambda i: types.SimpleNamespace(x=image(i)[0])), None, num_workers=2, pin_memory=True)
        assert [box.x.max() for box in list(boxed)] == list(range(1500))
        """)
    )


@pytest.mark.parametrize("who", ["trainer at start", "trainer later", "worker"])
@pytest.mark.fork
def test_running_out_of_descriptors_names_the_limit(who, run):
    run(
        program(f"""
        import gc
        hoard = []
        def exhaust(spare=0):
            resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
            with pytest.raises(OSError):
                while True:
                    hoard.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(spare):
                os.close(hoard.pop())
        def attempt(spare):
            init = (lambda _: exhaust()) if "{who}" == "worker" else None
            "{who}" == "trainer at start" and exhaust(spare)
            iterator = iter(Loader(Made(9, image), num_workers=2, worker_init_fn=init))
            "{who}" == "trainer later" and exhaust()
            list(iterator)
        def sockets():  # and not pipes, of which multiprocessing loses some when it can't fork
            return {{each for each in descriptors() if "socket:" in str(each)}}
        gc.disable()  # or it would hide what a failed start leaves open
        before = sockets()
        for spare in range(16 if "{who}" == "trainer at start" else 1):
            with pytest.raises(OSError) as caught:
                attempt(spare)
            assert "`ulimit -n` (RLIMIT_NOFILE) is 300" in full_text(caught.value), spare
            del caught
            while hoard:
                os.close(hoard.pop())
            assert eventually(lambda: not descendants() and sockets() == before, 5), spare
        assert len(list(Loader(Made(9, image), num_workers=2))) == 9
        """)
    )


@pytest.mark.parametrize(("limit", "flag"), [("RLIMIT_AS", "-v"), ("RLIMIT_FSIZE", "-f")])
@pytest.mark.fork
def test_running_out_of_memory_names_the_limit(limit, flag, run):
    run(
        program(f"""
        import numpy as np
        def restrict(worker):
            room = 10**8 + (kilobytes("VmSize") * 1024 if "{flag}" == "-v" else 0)
            resource.setrlimit(resource.{limit}, (room, room))
        with pytest.raises(OSError) as caught:
            list(Loader(Made(1000, lambda _: np.zeros(10**5)), 1000, num_workers=1, worker_init_fn=restrict))
        assert "`ulimit {flag}` ({limit})" in full_text(caught.value)
        """)
    )


def test_a_datasets_own_pools_survive_handled_signals_and_end_with_the_worker(run):
    run(
        program("""
        from concurrent.futures import ProcessPoolExecutor
        fork, pools = multiprocessing.get_context("fork"), []
        def init(worker):
            pools.extend([fork.Pool(1), ProcessPoolExecutor(1, fork)])
        def make(index):
            return pools[1].submit(abs, pools[0].apply(int, (index,))).result()
        signal.signal(signal.SIGUSR1, lambda *_: None)
        loader = Loader(Made(9, make), num_workers=1, worker_init_fn=init, timeout=20, multiprocessing_context=fork)
        iterator = iter(loader)
        next(iterator)
        os.killpg(0, signal.SIGUSR1)
        assert flat(iterator) == list(range(1, 9))
        """)
    )


def test_a_thread_that_outlives_its_processs_target_is_not_cut_short_silently(start):
    source = program("""
        def target():
            iterator = iter(Loader(Made(30, lambda _: time.sleep(0.02) or 1), num_workers=1))
            threading.Thread(target=lambda: print(len(list(iterator)))).start()
        child = multiprocessing.get_context("fork").Process(target=target)
        child.start(), child.join()
    """)
    script = start(source).finish(quiet=False)
    # Newer Pythons wait for the thread before they run the exit hook that ends the workers.
    assert script.output == "30\n" or "This iterator was closed" in script.errors


def test_closing_gives_up_on_a_start_that_is_stuck_and_that_ends_its_own_worker(silent):
    class Reluctant:
        def __len__(self):
            return 4

        __getitem__ = int

        def __reduce__(self):
            pickling.set()
            assert go_on.wait(60)
            return range, (4,)

    def close():
        assert pickling.wait(60)
        loader.close()
        go_on.set()

    pickling, go_on, before = threading.Event(), threading.Event(), descendants()
    loader = Loader(Reluctant(), num_workers=2, multiprocessing_context="forkserver")
    (closer := threading.Thread(target=close)).start()
    with pytest.raises(RuntimeError, match="was closed"):
        iter(loader)
    closer.join()
    assert eventually(lambda: descendants() == before, 20)


def test_a_worker_that_is_asked_about_before_its_start_still_counts_as_alive(monkeypatch):
    start = WorkerProcess.start
    monkeypatch.setattr(WorkerProcess, "start", lambda process, *rest: (process.exited(), start(process, *rest)))
    iterator = iter(Loader(Made(9), num_workers=1))
    assert [handle.is_alive() for handle in iterator._pipeline.pool.handles()] == [True]


def test_closing_from_another_thread_always_reads_as_closed():
    rng = random.Random(0)
    for _ in range(60):
        loader = Loader(Made(10**9), num_workers=2)
        iterator = iter(loader)
        closer = threading.Timer(rng.uniform(0, 0.02), loader.close)
        closer.start()
        with pytest.raises(RuntimeError, match="was closed"):
            collections.deque(iterator, 0)
        closer.join()
