"""Datasets and probes that the tests share. Workers import this under spawn, so it needs only NumPy."""

import contextlib
import ctypes
import json
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import namedtuple
from pathlib import Path

import numpy as np

import loaderpool
from loaderpool._pools import shutdown

METHODS = ["fork", "spawn", "forkserver"]

Process = namedtuple("Process", "pid state parent session")
Pair = namedtuple("Pair", "left right")


def processes():
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{name}/stat").read_text().rpartition(")")[2].split()
            yield Process(int(name), fields[0], int(fields[1]), int(fields[3]))


def descendants():
    everyone, found = list(processes()), [os.getpid()]
    for pid in found:
        found += [p.pid for p in everyone if p.parent == pid]
    return set(found[1:])


def alive(pid):
    return any(p.pid == pid and p.state != "Z" for p in processes())


def descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return found


def mappings(name="loaderpool", pid="self"):
    """The size of each mapped memory file, by inode."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if f"memfd:{name}" in line]
    return {row[4]: int(row[0].split("-")[1], 16) - int(row[0].split("-")[0], 16) for row in rows}


def slab_bytes():
    return sum(mappings("loaderpool-slab").values())


def kilobytes(field, pid="self", file="status"):
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"\n{field}:")[1].split()[0])


def is_locked(address):
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        head = line.split()[0]
        if not head.endswith(":"):
            low, high = (int(part, 16) for part in head.split("-"))
            inside = low <= address < high
        elif inside and head == "VmFlags:":
            return "lo" in line.split()
    raise AssertionError("the address isn't mapped")


def resources():
    return {
        "processes": descendants(),
        "descriptors": descriptors(),
        "threads": set(threading.enumerate()),
        "slabs": set(mappings()),
    }


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def wait_until(condition):
    assert eventually(condition, 60), "it never happened"


def wait_for_file(path):
    wait_until(Path(path).exists)


def is_asleep(pid, name=""):
    """Whether its main thread is blocked, and has that name."""
    return f"{name}) S " in Path(f"/proc/{pid}/stat").read_text()


def wait_until_stuck(*pids):
    """Until each is inside `stuck_in_c` or `stuck_in_python`."""
    wait_until(lambda: all(is_asleep(pid, "stuck") for pid in pids))


def is_polling(thread):
    return "poll" in Path(f"/proc/self/task/{thread.native_id}/wchan").read_text()


def once_polling(action, *arguments):
    """Starts a thread, which calls `action` when the calling thread is blocked in poll or epoll."""
    caller = threading.current_thread()
    thread = threading.Thread(target=lambda: (wait_until(lambda: is_polling(caller)), action(*arguments)))
    thread.start()
    return thread


def worker_pids(iterator):
    return [worker.pid for worker in iterator._pipeline.pool.handles()]


def shorten_grace(seconds=0.2):
    """For a program whose workers are stuck on purpose: they are stopped soon, and without the warning."""
    shutdown.GRACE = seconds
    logging.getLogger("loaderpool").addFilter(lambda record: "was stopped" not in record.msg)


def full_text(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def assert_same(ours, theirs):
    """Equal in class, dtype, shape and every byte, all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(ours, theirs)
    elif hasattr(ours, "is_leaf"):
        assert (ours.dtype, ours.shape, ours.requires_grad) == (theirs.dtype, theirs.shape, theirs.requires_grad)
        assert ours.tolist() == theirs.tolist()
    elif hasattr(ours, "keys"):
        assert list(ours) == list(theirs)
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs)
        for a, b in zip(ours, theirs):
            assert_same(a, b)
    else:
        assert ours == theirs


class Made:
    """Sample i is make(i)."""

    def __init__(self, size, make=int):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class Batched(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


class Seasons(Made):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class At:
    """Calls `action` before sample `where`. With `once`, a file's path, only the first time in any process."""

    def __init__(self, where, action, once=None, make=int):
        self.where, self.action, self.once, self.make = where, action, once, make

    def __call__(self, index):
        if index == self.where and not (self.once and os.path.exists(self.once)):
            if self.once:
                Path(self.once).touch()
            self.action()
        return self.make(index)


class Stream:
    """Each worker gives its share of range(size), with a draw from each generator."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = loaderpool.get_worker_info()
        for item in range(info.id, self.size, info.num_workers) if info else range(self.size):
            yield noisy(item)


def noisy(index):
    return np.array([index, random.random(), np.random.standard_normal(), loaderpool.rng().random()])


def image(index):
    return np.full((128, 128), index, np.float32), index


def check_images(batch):
    pixels, labels = batch
    assert (np.asarray(pixels) == np.asarray(labels)[:, None, None]).all()
    return labels.tolist()


def own_pid(index):
    return os.getpid()


def fail():
    raise ValueError("corrupt file")


def segfault():
    ctypes.string_at(0)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def bus_error():
    import mmap
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.truncate(4096)
        view = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        view[0]


def overflow_stack():
    # Freeing a chain of iterators recurses in C, where no recursion limit applies.
    chain = iter([0])
    for _ in range(1_000_000):
        chain = map(int, chain)
    next(chain)


def exit_at_once():
    os._exit(0)


def exit_politely():
    sys.exit(3)


def _call_this_thread_stuck():
    ctypes.PyDLL(None).prctl(15, b"stuck")  # PR_SET_NAME


def stuck_in_python():
    _call_this_thread_stuck()
    time.sleep(60)


def stuck_in_c():
    """Holds the GIL, and goes back to sleep after any signal."""
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    _call_this_thread_stuck()
    libc.pthread_mutex_lock(mutex)


def fields_of(loader):
    """The private parts of its state."""
    return json.loads(loader.state_dict()["state"])[1]
