"""Stopping never damages the user's work, and what is idle or finished holds little."""

import fcntl
import gc
import itertools
import mmap
import multiprocessing
import os
import threading
import time
import weakref

import numpy as np
import pytest
from support import (
    At,
    Made,
    descendants,
    eventually,
    flat,
    full_text,
    image,
    kill_self,
    kilobytes,
    slab_bytes,
    stuck_in_c,
    wait_until,
)
from test_lifecycle import program

import loaderpool
from loaderpool import Loader, WorkerDiedError, WorkerTimeoutError
from loaderpool._worker import serve


class Writes:
    """Sample 1 marks its start and its end, which comes a while after `let_finish`."""

    def __init__(self):
        self.marks = mmap.mmap(-1, 3)

    def __call__(self, index):
        if index == 1:
            self.marks[0] = 1
            wait_until(lambda: self.marks[2])
            time.sleep(0.8)
            self.marks[1] = 1
        return index

    def wait_for_start(self):
        assert eventually(lambda: self.marks[0], 20)

    def let_finish(self):
        self.marks[2] = 1


@pytest.mark.parametrize("how", ["drop", "close"])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.fork
def test_a_running_sample_finishes(how, threads, caplog):
    writes, before = Writes(), descendants()
    loader = Loader(Made(9, writes), num_workers=2, threads_per_worker=threads)
    iterator = iter(loader)
    writes.wait_for_start(), writes.let_finish()
    loader.close() if how == "close" else None
    del iterator
    assert writes.marks[1] and not caplog.records
    assert eventually(lambda: descendants() == before, 0 if how == "close" else 5)


def test_a_running_sample_finishes_at_exit(run):
    source = program("""
        def make(index):
            print("begun", flush=True), Path("begun").touch(), time.sleep(1), print("ended")
        shorten_grace(5)
        iterator = iter(Loader(Made(1, make), None, num_workers=1, multiprocessing_context="fork"))
        wait_for_file("begun")
    """)
    assert run(source).split() == ["begun", "ended"]


@pytest.mark.fork
def test_a_sample_that_is_cut_is_named(short_grace, caplog):
    writes = Writes()
    iterator = iter(Loader(Made(9, writes), num_workers=2))
    writes.wait_for_start()
    del iterator
    (message,) = caplog.messages
    assert "stopped while loading sample 1" in message and "0.2 seconds" in message


def test_ctrl_c_ends_the_grace_at_once(run):
    run(
        program("""
        shorten_grace(60)
        iterator, pids = stuck_workers()
        once_polling(os.killpg, 0, signal.SIGINT)
        started = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            del iterator
            eventually(bool, 10)
        assert time.monotonic() - started < 5 and not any(map(alive, pids))
        """)
    )


@pytest.mark.parametrize(("fault", "kind"), [(kill_self, WorkerDiedError), (stuck_in_c, WorkerTimeoutError)])
@pytest.mark.fork
def test_an_error_comes_at_once_and_the_healthy_workers_still_finish(fault, kind):
    writes, before = Writes(), descendants()
    loader = Loader(Made(9, At(0, lambda: (writes.wait_for_start(), fault()), make=writes)), num_workers=2, timeout=2)
    iterator = iter(loader)
    with pytest.raises(kind):
        next(iterator)
    assert not writes.marks[1]
    with pytest.raises(kind) as again:
        next(iterator)
    assert "Call iter()" in full_text(again.value)
    writes.let_finish()
    assert eventually(lambda: descendants() == before, 10) and writes.marks[1]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.fork
def test_a_streams_finally_runs(options):
    cleaned = mmap.mmap(-1, 1)

    class Cleans:
        def __iter__(self):
            try:
                yield from range(1000)
            finally:
                cleaned[0] += 1

    with Loader(Cleans(), 4, **options) as loader:
        for epoch in range(3):
            next(iter(loader))
            assert cleaned[0] == epoch + (not loader.persistent_workers)
    assert cleaned[0] == 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"threads_per_worker": 4}, {"pin_memory": True}])
def test_a_dataset_that_holds_its_iterator_is_collected(options):
    dataset = Made(100)
    dataset.iterator = iter(Loader(dataset, 4, **options))
    next(dataset.iterator)
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert reference() is None


def test_a_handlers_exception_in_a_drop_is_raised_and_the_workers_end(run):
    run(
        program("""
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        for delay in 0.0001, 0.001, 0.1:
            iterator, pids = stuck_workers()
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, delay)
                del iterator
                eventually(bool, 5)
            iterator = None
            assert not any(map(alive, pids))
        """)
    )


def test_a_handlers_exception_in_next_loses_no_batch_or_says_that_it_is_over(run):
    run(
        program("""
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)

        def rings_once(index, rung=[]):
            if index == 1 and not rung:
                rung.append(True), signal.raise_signal(signal.SIGALRM)
            return index
        class Rings(int):
            def __reduce__(self):
                return rings_once, (int(self),)

        iterator = iter(Loader(Made(4, Rings), None, num_workers=1, multiprocessing_context="fork"))
        assert next(iterator) == 0
        with pytest.raises(TimeoutError):
            next(iterator)
        assert list(iterator) == [1, 2, 3]

        iterator = iter(Loader(Made(4), sampler=(rings_once(i, []) for i in range(4))))
        next(iterator)
        with pytest.raises(TimeoutError):
            next(iterator)
        with pytest.raises(RuntimeError, match="interrupted.*Call iter"):
            next(iterator)
        """)
    )


_unpickled = []


def receive():
    _unpickled.append(True)


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.fork
def test_an_abandoned_reply_is_unpickled_so_that_it_can_release_what_it_holds(pin_memory):
    sent = [mmap.mmap(-1, 1) for _ in range(2)]

    class Handle:
        def __reduce__(self):
            sent[loaderpool.get_worker_info().id][0] += 1
            return receive, ()

    _unpickled.clear()
    options = {"num_workers": 2, "persistent_workers": True, "pin_memory": pin_memory}
    with Loader(Made(20, lambda _: Handle()), None, **options) as loader:
        for ahead in 0, 0, 3, 3:
            least = sent[0][0] + sent[1][0] + 1 + ahead
            list(itertools.islice(iterator := iter(loader), 1))
            wait_until(lambda least=least: sent[0][0] + sent[1][0] >= least)
            del iterator
        list(loader)
    assert len(_unpickled) == sent[0][0] + sent[1][0] > 24


def test_finished_loaders_keep_one_set_of_slabs_and_soon_none():
    loaders = [Loader(Made(16, image), 2, num_workers=2) for _ in range(5)]
    for loader in loaders:
        assert sum(1 for _ in loader) == 8
        assert [other.stats().shared_bytes > 0 for other in loaders] == [other is loader for other in loaders]
        assert slab_bytes() < 1.1 * loader.stats().shared_bytes
    assert eventually(lambda: not slab_bytes(), 10)


def test_an_idle_worker_gives_back_its_heap_and_its_slabs(monkeypatch):
    monkeypatch.setattr(serve, "_HEAP_IDLE", 0.2), monkeypatch.setattr(serve, "_SLAB_IDLE", 0.2)

    def make(index):
        return np.ones(200 << 20, np.uint8)[: 20 << 20] * index, os.getpid()

    with Loader(Made(2, make), None, num_workers=1, persistent_workers=True, multiprocessing_context="fork") as loader:
        for _ in range(2):
            ((pid, total),) = {
                (pid, int(pixels.sum()) - number * (20 << 20)) for number, (pixels, pid) in enumerate(loader)
            }
            assert total == 0 and eventually(lambda pid=pid: kilobytes("RssShmem", pid) < 1000, 10)
            assert kilobytes("RssAnon", pid) < kilobytes("RssAnon") + 50_000


@pytest.mark.fork
def test_long_index_lists_reach_the_worker_outside_next():
    done = mmap.mmap(-1, 1)

    class Counts(Made):
        def __getitems__(self, indices):
            done[0] += 1
            return sum(indices)

    iterator = iter(Loader(Counts(10**6), 200_000, num_workers=1, collate_fn=int, prefetch_factor=3))
    assert eventually(lambda: done[0] == 3, 20) and sum(iterator) == sum(range(10**6))


def test_no_batch_touches_the_import_system(run):
    run("""
        import sys
        from loaderpool import Loader
        from support import Made
        inside = Loader(Made(3, lambda _: tuple(sys.meta_path)), None)
        seen = {finders for during in inside for finders in (during, tuple(sys.meta_path))}
        assert len(seen) == 1 and "torch" not in sys.modules
    """)


def test_a_context_that_makes_threads_is_refused():
    context = type("Threads", (multiprocessing.context.SpawnContext,), {"Process": threading.Thread})()
    with pytest.raises(ValueError, match="makes threads"):
        Loader(Made(4), num_workers=1, multiprocessing_context=context)
    loader = Loader(Made(4), num_workers=1)
    loader.multiprocessing_context = context
    with pytest.raises(ValueError, match="makes threads"):
        iter(loader)


def test_closing_from_a_signal_handler_never_passes_for_the_end(run):
    run(
        program("""
        for attempt in range(400):
            loader = Loader(Made(0), 2, sampler=range(10**9), collate_fn=list)
            iterator = iter(loader)
            signal.signal(signal.SIGALRM, lambda *_: loader.close())
            signal.setitimer(signal.ITIMER_REAL, 0.0003 + attempt * 1e-6)
            with pytest.raises(RuntimeError, match="was closed"):
                for batch in iterator:
                    assert len(batch) == 2
        """)
    )


@pytest.mark.parametrize("another_stop", [False, True])
def test_ctrl_c_works_after_a_shell_command_that_began_during_a_stop(run, another_stop):
    """system() puts back the handler that it found, which was the one that holds Ctrl-C back."""
    run(
        program(f"""
        from loaderpool._native.process import uninterrupted

        def start_command():
            command.start()
            assert eventually(lambda: os.path.exists("began"), 20)

        command = threading.Thread(target=os.system, args=["touch began; until [ -e end ]; do sleep 0.01; done"])
        uninterrupted(start_command)
        open("end", "w").close()
        command.join()
        if {another_stop}:
            list(Loader(Made(2), num_workers=1))
        signal.alarm(20)
        with pytest.raises(KeyboardInterrupt):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(10)
        """)
    )


@pytest.mark.parametrize("mapped", [False, True])
def test_a_workers_file_locks_are_free_when_its_epoch_has_ended(tmp_path, mapped):
    """The loop doesn't wait for the kernel to free a finished worker, which is when files are usually closed."""

    def lock(_):
        fcntl.flock(file := os.open(tmp_path / "lock", os.O_RDWR), fcntl.LOCK_SH)
        ballast.append(mapped and mmap.mmap(file, 1))
        ballast.append(b"x" * (1 << 27))
        return True

    ballast = []
    (tmp_path / "lock").write_text("x")
    before, loader = descendants(), Loader(Made(2, lock), num_workers=2, multiprocessing_context="fork")
    assert flat(loader) == [True, True]
    with open(tmp_path / "lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    loader.close()
    assert descendants() == before
