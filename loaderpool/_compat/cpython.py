"""Every use of a private name of CPython's. A test checks that each still exists."""

import _thread
import atexit
import contextlib
import multiprocessing
import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

# The live table, where ForkingPickler itself makes a copy for each message.
FORKING_REDUCERS: dict[type, Any] = vars(ForkingPickler)["_extra_reducers"]
unlisted_threads: set[int] = set()  # the native ids of those that are running


def start_unlisted_thread(action: Callable[[], object]) -> None:
    """Neither `threading.enumerate()` nor the exit sees it, and starting it doesn't wait for it."""

    def run() -> None:
        unlisted_threads.add(threading.get_native_id())
        try:
            action()
        finally:
            unlisted_threads.discard(threading.get_native_id())

    _thread.start_new_thread(run, ())


def is_importing_main() -> bool:
    """Whether this is a spawned process that hasn't reached its target yet."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def inherited_by_children() -> dict[str, Any]:
    """Each new Process takes a copy, which is pickled with it."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def disown(child: Any) -> None:
    """At exit, multiprocessing would signal the child and wait for ever, even from a fork of this process."""
    multiprocessing.process._children.discard(child)  # type: ignore[attr-defined]


def close_pipes(child: Any) -> None:
    """`child.close()` refuses if someone else has collected the child. loky's pipes close when they are freed."""
    with contextlib.suppress(OSError, AttributeError):
        child._popen.close()


def replace_last_exit(exit_: Callable[[int], object]) -> None:
    """A forked process ends with this call, after whatever tools such as coverage.py have wrapped around its target."""
    os._exit = exit_  # type: ignore[assignment]


class _Keeper(list[object]):
    """Keeps whatever it is compared with, which is the only way to get at the registered exit functions."""

    def __eq__(self, other: object) -> bool:
        self.append(other)
        return False


_exit_functions: Any = _Keeper()


def keep_exit_functions() -> None:
    """One may be the last to refer to an object of the parent's, whose finalizer would run here if it were freed."""
    atexit.unregister(_exit_functions)


def forget_exit_functions() -> None:
    keep_exit_functions()
    atexit._clear()


def forget_executors() -> None:
    """A process that was forked from an executor's thread would join itself at exit."""
    for module, registry in ("thread", "_threads_queues"), ("process", "_threads_wakeups"):
        if executors := sys.modules.get(f"concurrent.futures.{module}"):
            getattr(executors, registry).clear()


def run_exit_functions() -> None:
    """What the interpreter's exit would do. That comes later or, after a fork, not at all."""
    for stop_executors in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_executors()
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
