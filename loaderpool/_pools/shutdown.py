"""Ending worker processes, however stuck.

Set the stop flag and hang up: an idle worker leaves at once, a busy one after its sample. They share one grace. Then
follow a timetable of signals for those that remain, and last close the lifelines, which no worker survives.
"""

import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from signal import SIGKILL, SIGTERM

from loaderpool._errors import ignoring, log_warning
from loaderpool._native.memory import pid
from loaderpool._native.process import interrupt_is_held, uninterrupted, with_signals_held
from loaderpool._protocol import Phase

from .process import WorkerProcess, wait_for_exit
from .status import WorkerStatus

GRACE = 5.0
# Seconds after the grace, the signal, and whether a worker that is running its finalizers is spared.
# The first SIGTERM unwinds the worker's Python code; the second exits at once, with status 0.
_TIMETABLE = ((0.0, SIGTERM, True), (0.1, SIGTERM, True), (0.15, SIGKILL, True), (0.5, SIGKILL, False))
_KILL_WAIT = 0.2
_START_WAIT = 1.0
_SHORT_WAIT = 0.04  # the longest that an error, or Ctrl-C, waits for us

_open: set["Shutdown"] = set()
_unkillable: set[WorkerProcess] = set()  # asleep in the kernel; collected on a later occasion
_inherited: list[object] = []
_registered: set[tuple[int, Callable[[], None]]] = set()
_exiting = False


def log_stopped(status: WorkerStatus, overdue: bool) -> None:
    if overdue or status.phase not in (Phase.STARTING, Phase.IDLE, Phase.LEAVING):
        log_warning(
            "DataLoader worker (%s) was stopped %s, because %s. Whatever it was writing may be incomplete.",
            status.process,
            "in its finalizers" if status.phase == Phase.LEAVING else status.activity,
            f"it didn't end within {GRACE:g} seconds" if overdue else "the wait for it was interrupted",
        )


class Shutdown:
    """The end of one pool's `processes`. It may be run again, on any thread, and is run at exit."""

    def __init__(
        self, processes: list[WorkerProcess], first: Callable[[], None], last: Callable[[list[WorkerProcess]], None]
    ) -> None:
        self._processes = processes
        self._first: Callable[[], None] | None = first
        self._last: Callable[[list[WorkerProcess]], None] | None = last
        self._deadline = 0.0
        self._lock = threading.RLock()
        self._holder: int | None = None  # the thread that has the lock
        self._pid = pid()

    def run(self, wait: bool) -> None:
        # In a forked child the workers are the parent's, and hanging up would end them.
        if self._pid == pid():
            uninterrupted(self._finish if wait else self._finish_in_background)

    def exclusively(self, action: Callable[[], None]) -> None:
        """Keeps a worker's start and the steps of the end from overlapping.

        The later one gives up if it interrupts the earlier on its thread, or has waited long for it. So whoever starts
        a worker has to look afterwards whether the pool was closed, and if so close it again.
        """
        if self._first is not None:  # registered only now, so that a half-built pool isn't kept for ever
            before_exit(_end_all, priority=100)
            _open.add(self)
        deadline = time.monotonic() + _START_WAIT
        while (holder := self._holder) is not None:
            if holder == threading.get_ident() or time.monotonic() > deadline:
                return
            time.sleep(0.002)
        with self._lock:
            try:
                self._holder = threading.get_ident()
                action()
            finally:
                self._holder = None

    def _ask(self) -> None:
        self.exclusively(self._hang_up)

    def _hang_up(self) -> None:
        if self._first is not None:
            self._first()
            for process in self._processes:
                process.board.request_stop()
                process.channel.hang_up()
            self._first, self._deadline = None, time.monotonic() + GRACE

    def _finish_in_background(self) -> None:
        self._ask()
        with ignoring(RuntimeError):  # there are no more threads
            if wait_for_exit(list(self._processes), time.monotonic() + _SHORT_WAIT):
                return threading.Thread(target=self._finish, name="loaderpool-shutdown", daemon=True).start()
        self._finish()

    def _finish(self) -> None:
        self._ask()
        if self._first is not None:  # a start is in the way, and the grace hasn't begun
            return
        try:
            while wait_for_exit(list(self._processes), time.monotonic() + _SHORT_WAIT):
                if time.monotonic() > self._deadline or interrupt_is_held():
                    break
        finally:
            self.exclusively(self._stop_the_rest)

    def _stop_the_rest(self) -> None:
        try:
            for process in [process for process in self._processes if not process.exited()]:
                self._report(process, overdue=time.monotonic() > self._deadline)
            _stop_by_signals(list(self._processes))
        finally:
            with_signals_held(self._release)

    def _report(self, process: WorkerProcess, overdue: bool) -> None:
        log_stopped(process.status(), overdue)

    def _release(self) -> None:
        ended = list(self._processes)
        for process in ended:
            process.send_signal(SIGKILL)
        wait_for_exit(ended, time.monotonic() + _KILL_WAIT)
        for process in *ended, *_unkillable:
            (_unkillable.discard if process.exited() else _unkillable.add)(process)
            process.release()
        self._processes.clear()
        last, self._last = self._last, None
        _open.discard(self)
        if last is not None:
            last(ended)


def _stop_by_signals(processes: list[WorkerProcess]) -> None:
    started = time.monotonic()
    for seconds, number, spare in _TIMETABLE:
        for process in wait_for_exit(processes, started + seconds):
            if not (spare and process.board.phase == Phase.LEAVING):
                process.send_signal(number)


def before_exit(action: Callable[[], None], priority: int) -> None:
    """Higher priorities come first. Unlike atexit, this also works when this process is a multiprocessing child."""
    if (os.getpid(), action) not in _registered:
        _registered.add((os.getpid(), action))
        multiprocessing.util.Finalize(None, uninterrupted, (action,), exitpriority=priority)


def _end_all() -> None:
    global _exiting
    _exiting = True
    for step in Shutdown._ask, Shutdown._finish:
        for shutdown in list(_open):
            step(shutdown)


def is_exiting() -> bool:
    return _exiting


def forget_pools() -> None:
    """In a forked child. They are kept, not freed: freeing a pinned batch that they hold would call CUDA."""
    _inherited.extend([*_open, *_unkillable])
    _open.clear()
    _unkillable.clear()
