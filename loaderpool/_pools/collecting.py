"""Collecting workers that have finished. The kernel takes a while to free a large process, and nobody need wait."""

import contextlib
import os
import threading
import time

from loaderpool._compat import cpython

_pending: "dict[threading.Lock, int]" = {}  # a lock that is held until a worker is collected, and its parent's pid


def collect_later(worker: int) -> None:
    def collect() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(worker, 0)
        _pending.pop(done, None)
        done.release()

    done = threading.Lock()
    done.acquire()
    try:
        _pending[done] = os.getpid()
        cpython.start_unlisted_thread(collect)
    except RuntimeError:  # no more threads, or the interpreter is ending
        collect()


def wait_until_collected(seconds: float = 5.0) -> None:
    deadline = time.monotonic() + seconds
    for done, parent in _pending.copy().items():
        if parent == os.getpid() and done.acquire(timeout=max(0, deadline - time.monotonic())):
            done.release()
