"""Faults inside workers: each ends in one clear error, and nothing on stderr."""

import ctypes
import dataclasses
import errno
import fcntl
import json
import logging
import os
import pickle
import re
import select
import signal
import subprocess
import termios
import threading
import time
import traceback
from functools import partial

import numpy as np
import pytest
import support
from support import (
    METHODS,
    At,
    Batched,
    Made,
    check_images,
    fail,
    flat,
    full_text,
    image,
    kill_self,
    stuck_in_c,
    wait_until,
)

from loaderpool import Feed, Loader, WorkerDiedError, WorkerTimeoutError
from loaderpool._native import descriptor
from loaderpool._pipeline import supervisor

pytestmark = pytest.mark.usefixtures("silent")


class Pickles:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()


def faulty(action, stage, **options):
    arguments = {
        "init": {"dataset": Made(8), "worker_init_fn": lambda _: action()},
        "fetch": {"dataset": Made(8, At(5, action))},
        "getitems": {"dataset": Batched(8, At(5, action))},
        "collate": {"dataset": Made(8), "collate_fn": lambda batch: 5 in batch and action()},
        "pickle": {"dataset": Made(8), "collate_fn": lambda batch: 5 in batch and Pickles(action)},
    }[stage]
    return Loader(batch_size=2, num_workers=2, **arguments, **options)


WHERE = {
    "init": "in worker_init_fn",
    "fetch": "while loading sample 5",
    "getitems": "while loading the batch of samples [4, 5]",
    "collate": "while collating the batch of samples [4, 5]",
    "pickle": "while pickling the batch of samples [4, 5]",
}


@pytest.mark.parametrize("stage", WHERE)
@pytest.mark.parametrize(
    ("action", "number", "code", "has_stack"),
    [
        (support.segfault, signal.SIGSEGV, None, True),
        (support.bus_error, signal.SIGBUS, None, True),
        (os.abort, signal.SIGABRT, None, True),
        (support.overflow_stack, signal.SIGSEGV, None, True),
        (kill_self, signal.SIGKILL, None, False),
        (support.exit_at_once, None, 0, False),
        (support.exit_politely, None, 3, True),
    ],
)
def test_a_death_names_cause_stage_and_sample(action, number, code, has_stack, stage):
    iterator = iter(faulty(action, stage))
    with pytest.raises(WorkerDiedError) as caught:
        list(iterator)
    error = caught.value
    assert (error.signal, error.exit_code, error.index) == (number, code, 5 if stage == "fetch" else None)
    assert f"DataLoader worker (pid {error.pid})" in str(error) and WHERE[stage] in str(error)
    assert (number.name if number else f"exit code {code}") in str(error)
    files = set(re.findall(r'File "(.*)"', str(error)))
    assert bool(files) == has_stack and not any("/loaderpool/_" in file or "multiprocessing" in file for file in files)
    assert "in test_a_death" not in str(error)  # which the worker was forked from
    assert str(error).count("most recent call") == has_stack  # and none of our own threads
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
    with pytest.raises(WorkerDiedError):  # and not a short epoch
        next(iterator)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pidfd", [True, False])
def test_a_kill_from_outside_is_raised_from_next(method, pidfd, monkeypatch):
    if not pidfd:
        monkeypatch.setattr(descriptor, "process_handle", refuse_pidfd)
    dataset = Made(99, At(1, stuck_in_c, make=support.own_pid))
    iterator = iter(Loader(dataset, None, num_workers=1, multiprocessing_context=method))
    pid = next(iterator)
    support.wait_until_stuck(pid)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not support.alive(pid))  # the training step, where nothing may be raised
    started = time.monotonic()
    with pytest.raises(WorkerDiedError, match="SIGKILL while loading sample 1.\n.*out-of-memory") as caught:
        next(iterator)
    assert time.monotonic() - started < 1
    assert (caught.value.pid, caught.value.worker_id) == (pid, 0)


def refuse_pidfd(pid):
    raise PermissionError(errno.EPERM, "as in an old container")


@pytest.mark.parametrize("pidfd", [True, False])
@pytest.mark.parametrize("ignore_sigchld", [True, False])
@pytest.mark.fork
def test_a_death_is_seen_though_a_grandchild_holds_the_socket(pidfd, ignore_sigchld, run):
    run(
        f"""
        import ctypes, os, signal, time, pytest
        from loaderpool import Loader, WorkerDiedError
        from loaderpool._native import descriptor
        from support import At, Made, segfault, wait_for_file

        def refuse(pid):
            raise OSError(38, "no pidfd")

        def die():
            if not ctypes.PyDLL(None).fork():  # from C, so that no hook closes the socket
                wait_for_file("seen")
                os._exit(0)
            segfault()

        if not {pidfd}:
            descriptor.process_handle = refuse
        if {ignore_sigchld}:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        started = time.monotonic()
        with pytest.raises(WorkerDiedError, match="SIGSEGV while loading sample 3"):
            list(Loader(Made(8, At(3, die)), num_workers=2))
        assert time.monotonic() - started < 1
        assert len(list(Loader(Made(8), num_workers=2))) == 8
        open("seen", "w").close()
        """
    )


@pytest.mark.fork
def test_a_worker_killed_in_the_middle_of_a_reply_gives_no_batch():
    def make(index):
        if index == 1:  # its traceback is too long for the socket, so the send blocks half way
            raise ValueError("x" * 2_000_000)
        return index

    iterator = iter(Loader(Made(4, make), num_workers=1))
    (worker,), unread = iterator._pipeline.pool._processes, ctypes.c_int()
    wait_until(lambda: fcntl.ioctl(worker.channel.socket.fd, termios.FIONREAD, unread) or unread.value > 50_000)
    os.kill(pid := support.worker_pids(iterator)[0], signal.SIGKILL)
    wait_until(lambda: not support.alive(pid))
    with pytest.raises(WorkerDiedError):
        assert flat(iterator) is None


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.fork
def test_a_timeout_shows_the_sample_and_the_stack(threads):
    action = stuck_in_c if threads == 1 else partial(support.eventually, bool, 60)
    with pytest.raises(WorkerTimeoutError, match="DataLoader timed out after 2 seconds.*sample 5") as caught:
        list(faulty(action, "fetch", timeout=2, threads_per_worker=threads))
    assert caught.value.index == 5 and "support.py" in caught.value.stack and caught.value.stack in str(caught.value)


@pytest.fixture
def stall_logged(monkeypatch):
    """A descriptor that is readable, in forked workers too, once the loader has logged."""
    logged = os.eventfd(0)
    monkeypatch.setattr(logging.getLogger("loaderpool"), "filters", [lambda _: os.eventfd_write(logged, 1) or True])
    yield logged
    os.close(logged)


@pytest.mark.fork
def test_a_long_stall_is_logged_once(stall_logged, monkeypatch, tmp_path, caplog):
    def stall():
        (tmp_path / "begun").touch()
        select.select([stall_logged], [], [], 60)
        time.sleep(1)  # in which it could be logged again

    iterator = iter(faulty(stall, "fetch"))
    first = [next(iterator), next(iterator)]
    support.wait_for_file(tmp_path / "begun")
    monkeypatch.setattr(supervisor, "STALL_SECONDS", 0.2)
    assert flat([*first, *iterator]) == list(range(8))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "sample 5" in record.message and "in stall" in record.message


@pytest.mark.fork
def test_a_long_training_step_is_no_timeout():
    for batch in Loader(Made(3, lambda i: time.sleep(0.05) or i), num_workers=1, timeout=1.5, prefetch_factor=1):
        time.sleep(1.6)
        last = batch
    assert last == 2


class Custom(OSError):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.path, self.line = path, line


@dataclasses.dataclass
class Fields(Exception):
    code: int


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


def caught_from_worker(error):
    def throw():
        raise error

    iterator = iter(faulty(throw, "fetch"))
    assert flat([next(iterator), next(iterator)]) == [0, 1, 2, 3]
    with pytest.raises(BaseException) as caught:
        next(iterator)
    assert flat(iterator) == [6, 7]
    return caught.value


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (Custom("a.jpg", line=3), ["path", "line"]),
        (Fields(7), ["code"]),
        (Slotted(7), ["code"]),
        (KeyError("missing"), []),
        (np.exceptions.AxisError(3, 2), ["axis", "ndim"]),
        (Exception("bare"), []),
        (KeyboardInterrupt(), []),
        (FileNotFoundError(2, "No such file", "a.jpg"), ["errno", "strerror", "filename"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "start", "reason"]),
        (json.JSONDecodeError("bad", "{x", 1), ["doc", "pos"]),
        (subprocess.CalledProcessError(2, ["ffmpeg"], stderr=b"x"), ["returncode", "cmd", "stderr"]),
        (ModuleNotFoundError("no cv2", name="cv2"), ["name"]),
        (SyntaxError("bad", ("a.py", 1, 2, "x")), ["filename", "lineno"]),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.fork
def test_an_exception_keeps_its_type_and_fields_and_the_loop_goes_on(error, fields):
    received = caught_from_worker(error)
    assert (type(received), received.args, str(received)) == (type(error), error.args, str(error))
    assert [getattr(received, name) for name in fields] == [getattr(error, name) for name in fields]
    shown = "".join(traceback.format_exception(received))
    assert "in throw" in shown and "while loading sample 5 in DataLoader worker process" in shown


@pytest.mark.fork
def test_an_exception_that_cannot_be_pickled_still_arrives():
    class Local(LookupError):
        pass

    error = Local("why", threading.Lock())
    error.code, error.handle = 3, lambda: None
    received = caught_from_worker(error)
    assert type(received) is Local and received.code == 3 and received.args[0] == "why"


@pytest.mark.parametrize("stage", WHERE)
def test_an_exception_names_its_stage_and_guesses_no_sample(stage):
    with pytest.raises(pickle.PicklingError if stage == "pickle" else ValueError, match="corrupt file") as caught:
        list(faulty(fail, stage))
    assert WHERE[stage] in full_text(caught.value)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"threads_per_worker": 2}, {"max_skips": 1}])
@pytest.mark.parametrize("kind", [Made, Batched])
def test_stop_iteration_is_an_error(options, kind):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(kind(4, At(2, lambda: next(iter([])))), **options))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_streams_collate_is_an_error(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(iter(range(4)), collate_fn=lambda _: next(iter([])), num_workers=workers))


@pytest.mark.fork
def test_an_unpicklable_batch_names_the_field():
    with pytest.raises(pickle.PicklingError, match=r"batch\[0\]\['meta'\]\[1\], of type lock"):
        list(Loader([{"x": np.ones(3), "meta": [1, threading.Lock()]}], collate_fn=list, num_workers=1))


@pytest.mark.fork
def test_a_batch_that_cannot_be_unpickled_is_an_error_at_its_place():
    class Bomb:
        def __reduce__(self):
            return fail, ()

    iterator = iter(Loader([Bomb(), 1], None, num_workers=1))
    with pytest.raises(ValueError, match="corrupt"):
        next(iterator)
    assert list(iterator) == [1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": [np.ones((2, 4))]}, r"sample\['x'\]\[0\].*shape \(2, 3\) in sample 10, but shape \(2, 4\) in sample 12"),
        ({"x": [1, 2]}, r"sample\['x'\].*length 1 in sample 10, but length 2 in sample 12"),
        ({"y": 1}, r"sample\['x'\].*a value in sample 10, but none in sample 12"),
        ({"x": [np.ones((2, 3))], "y": 1}, r"sample\['y'\].*no value in sample 10, but one in sample 12"),
        (None, "a mapping in sample 10, but type NoneType in sample 12"),
    ],
)
def test_unequal_samples_name_the_field_and_both_samples(workers, odd, message):
    dataset = Made(0, lambda i: odd if i == 12 else {"x": [np.ones((2, 3))]})
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        list(Loader(dataset, 4, sampler=range(10, 14), num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_samples_that_contain_themselves_or_nest_too_deep(workers):
    loop, deep = [], 0
    loop += [loop, loop]
    for _ in range(100_000):
        deep = [deep]
    for sample in loop, deep:
        with pytest.raises(RecursionError, match="Sample 0 contains itself, or is nested more than 64 deep"):
            list(Loader([sample], num_workers=workers))
    with pytest.raises(RecursionError, match="nested too deeply"):
        list(Loader([deep], None, num_workers=1))


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("name", ["dataset", "collate_fn"])
def test_what_cannot_be_spawned_is_named(method, name):
    lock = threading.Lock()
    options = {"dataset": Made(2), name: Made(2, lambda _: lock) if name == "dataset" else lambda _: lock}
    with pytest.raises(pickle.PicklingError, match=f"The {name} can't be pickled.*{method}"):
        iter(Loader(**options, num_workers=2, multiprocessing_context=method))


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_missing_main_guard_is_named(method, start):
    source = f"""
        from loaderpool import Loader
        list(Loader(list(range(10**6)), num_workers=2, multiprocessing_context="{method}"))
    """
    errors = start(source).finish(code=1, quiet=False).errors
    assert '`if __name__ == "__main__":`' in errors.partition("WorkerDiedError: ")[2]
    assert errors.count("Traceback") == 1


def test_a_class_under_the_main_guard_is_named(start):
    source = """
        from loaderpool import Loader
        if __name__ == "__main__":
            class Hidden(list): pass
            list(Loader(Hidden([1]), num_workers=1, multiprocessing_context="spawn"))
    """
    assert "couldn't unpickle the dataset" in start(source).finish(code=1, quiet=False).errors


@pytest.mark.parametrize("method", METHODS)
def test_closing_a_file_twice_harms_nothing(method):
    loader = Loader(Made(40, close_twice), 4, num_workers=2, multiprocessing_context=method)
    assert [label for batch in loader for label in check_images(batch)] == list(range(40))


_stale = []


def close_twice(index):
    for fd in _stale:
        try:  # noqa: SIM105
            os.close(fd)
        except OSError:
            pass
    _stale[:] = [os.open(os.devnull, os.O_RDONLY) for _ in range(3)]
    for fd in _stale:
        os.close(fd)
    return image(index)


@pytest.mark.parametrize("then", [int, partial(time.sleep, 60)])
def test_closing_every_descriptor_is_named(then):
    with pytest.raises(WorkerDiedError, match="a descriptor was closed"):
        list(Loader(Made(8, At(3, lambda: (os.closerange(3, 4096), then()), make=image)), num_workers=2))


@pytest.mark.fork
def test_the_main_process_closing_our_descriptors_is_named(run):
    run(
        """
        import os, pytest
        from loaderpool import Loader
        from support import Made, flat, full_text
        iterator = iter(Loader(Made(10**6), num_workers=2))  # more than can have arrived
        next(iterator)
        os.closerange(200, 4096)
        with pytest.raises(OSError) as caught:
            list(iterator)
        assert "descriptor was closed" in full_text(caught.value)
        assert flat(Loader(Made(3), num_workers=2)) == [0, 1, 2]
        """
    )


@pytest.mark.parametrize("strays_by", [fail, int])
def test_a_fork_that_strays_into_the_workers_code_touches_nothing(strays_by):
    def stray():
        if not (child := os.fork()):
            return strays_by()
        os.waitpid(child, 0)

    batches = list(Loader(Made(40, At(3, stray, make=image)), 2, num_workers=1))
    assert [label for batch in batches for label in check_images(batch)] == list(range(40))


def stop():
    return next(iter([]))


class StopsWhenUnpickled(list):
    def __reduce__(self):
        return stop, ()


class StopsInIter:
    def __iter__(self):
        return stop()


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": [StopsWhenUnpickled()], "batch_size": None, "num_workers": 1},
        {"dataset": [StopsWhenUnpickled()], "batch_size": None, "num_workers": 1, "pin_memory": True},
        {"dataset": StopsWhenUnpickled([1]), "num_workers": 1, "multiprocessing_context": "spawn"},
        {"dataset": StopsInIter()},
        {"dataset": StopsInIter(), "num_workers": 1},
        {"dataset": Feed(stop, int)},
        {"dataset": [1], "sampler": StopsInIter()},
        {"dataset": [1], "num_workers": 1, "worker_init_fn": lambda _: stop()},
    ],
)
def test_stop_iteration_never_passes_for_the_end(options):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(**options))


def sleep_in_c(seconds):
    """Holds the GIL, and returns early, with the time left, after any signal."""
    return ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.fork
def test_a_timeout_names_the_sample_though_asking_for_the_stack_frees_the_worker():
    with pytest.raises(WorkerTimeoutError, match="loading sample 5") as caught:
        list(faulty(partial(sleep_in_c, 600), "fetch", timeout=2))
    assert "sleep_in_c" in caught.value.stack


@pytest.mark.parametrize("library", [ctypes.PyDLL, ctypes.CDLL])
@pytest.mark.fork
def test_the_stall_warning_ends_no_call_early(library, stall_logged, monkeypatch, tmp_path, caplog):
    def poll(_):
        """Gives -1 after any signal."""
        (tmp_path / "begun").touch()
        return library(None).poll((ctypes.c_int * 2)(stall_logged, select.POLLIN), 1, 60_000)

    iterator = iter(Loader(Made(1, poll), num_workers=1))
    support.wait_for_file(tmp_path / "begun")
    wait_until(lambda: support.is_asleep(*support.worker_pids(iterator)))
    monkeypatch.setattr(supervisor, "STALL_SECONDS", 0.2)
    assert flat(iterator) == [1]
    assert "loading sample 0" in caplog.text and ("Python stack" in caplog.text) == (library is ctypes.CDLL)


def test_the_users_own_cause_survives():
    def throw():
        raise LookupError("outer") from OSError(2, "inner")

    with pytest.raises(LookupError) as caught:
        list(faulty(throw, "fetch"))
    cause = caught.value.__cause__
    assert (type(cause), cause.errno) == (FileNotFoundError, 2) and "in throw" in str(cause.__cause__)


class Holder:
    __slots__ = ("dropped", "kept")

    def __init__(self, dropped, kept):
        self.dropped, self.kept = dropped, kept

    def __call__(self, index):
        return index

    def __reduce__(self):
        return Holder, (None, self.kept)


@pytest.mark.fork
def test_a_pickling_error_names_the_attribute_that_pickle_stopped_at():
    holder = Holder(threading.Lock(), [0, partial(print, file=threading.RLock())])
    where = r"\.kept\[1\]\.keywords\['file'\], of type RLock"
    with pytest.raises(pickle.PicklingError, match=f"batch{where}"):
        list(Loader([holder], None, num_workers=1))
    with pytest.raises(pickle.PicklingError, match=rf"The dataset can't.*dataset\.make{where}"):
        iter(Loader(Made(1, holder), num_workers=1, worker_init_fn=abs, multiprocessing_context="spawn"))


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"threads_per_worker": 2}])
@pytest.mark.fork
def test_running_out_of_processes_or_threads_names_the_limit(options, run):
    run(f"""
        import multiprocessing.popen_fork, os, resource, pytest
        from loaderpool import Loader
        from support import Made, full_text
        list(Loader(Made(2), **{options}))
        if os.getuid() == 0:  # the limit doesn't hold for root
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        with pytest.raises((OSError, RuntimeError)) as caught:
            list(Loader(Made(2), **{options}))
        assert "`ulimit -u` (RLIMIT_NPROC) is 1" in full_text(caught.value)
    """)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_threads_without_room_for_their_stacks_name_that_limit(workers, run):
    run(f"""
        import resource, pytest
        from loaderpool import Loader
        from support import Made, full_text, kilobytes
        list(Loader(Made(2), num_workers={workers}))
        resource.setrlimit(resource.RLIMIT_AS, (most := (kilobytes("VmPeak") << 10) + (100 << 20), most))
        with pytest.raises(RuntimeError, match="can't start new thread") as caught:
            list(Loader(Made(128), 128, num_workers={workers}, threads_per_worker=128))
        text = full_text(caught.value)
        assert f"`ulimit -v` (RLIMIT_AS) is {{most}}" in text and "ulimit -u" not in text, text
    """)


def test_ctrl_c_while_a_stack_is_fetched_leaves_the_iterator_usable(monkeypatch, tmp_path):
    def interrupted(*_, **__):
        (tmp_path / "asked").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(supervisor, "STALL_SECONDS", 0.05)
    iterator = iter(Loader(Made(4, At(0, partial(support.wait_for_file, tmp_path / "asked"))), 2, num_workers=1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(iterator._pipeline.pool), "stack", interrupted)
        next(iterator)
    monkeypatch.setattr(supervisor, "STALL_SECONDS", 60)
    assert flat(iterator) == [0, 1, 2, 3]
