"""Ending workers, however stuck, within one second.

Set the stop flag and hang up: an idle worker leaves at once, a busy one after its sample. Then follow
a timetable of signals for those that haven't, and last close the lifelines, which no worker survives.
"""

import multiprocessing.util
import os
import time
from signal import SIGKILL, SIGTERM
from typing import Protocol

from loaderpool._native.process import uninterrupted
from loaderpool._process import WorkerProcess, wait_for_exit
from loaderpool._protocol import Stage

# Seconds from the start, the signal, and whether a worker that is running its finalizers is spared.
# The first SIGTERM unwinds the worker's Python code; the second exits at once, with status 0.
_PATIENT = ((0.2, SIGTERM, True), (0.3, SIGTERM, True), (0.35, SIGKILL, True), (0.75, SIGKILL, False))
_HURRIED = ((0.0, SIGTERM, True), (0.04, SIGKILL, False))  # an error is waiting to be raised
_KILL_WAIT = 0.2


class Closable(Protocol):
    def surrender(self) -> list[WorkerProcess]:
        """Stops any threads, and hands over the processes that need ending."""


_open: set[Closable] = set()
_unkillable: list[WorkerProcess] = []  # asleep in the kernel; collected on a later occasion
_registered_in = 0
exiting = False


def end(processes: list[WorkerProcess], hurry: bool = False) -> None:
    started = time.monotonic()
    try:
        for process in processes:
            process.board.request_stop()
            process.channel.hang_up()
        for seconds, number, spare in _HURRIED if hurry else _PATIENT:
            for process in wait_for_exit(processes, started + seconds):
                if not (spare and process.board.stage == Stage.LEAVING):
                    process.send_signal(number)
    finally:
        for process in processes:
            process.send_signal(SIGKILL)
        try:
            wait_for_exit(processes, time.monotonic() + _KILL_WAIT)
        finally:
            leftover, _unkillable[:] = [*processes, *_unkillable], []
            for process in leftover:
                process.release()
                if not process.exited():
                    _unkillable.append(process)


def close_at_exit(pool: Closable) -> None:
    global _registered_in
    _open.add(pool)
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        # Unlike atexit, this also runs when the main process is itself a multiprocessing child.
        multiprocessing.util.Finalize(None, uninterrupted, (_close_all,), exitpriority=100)


def forget(pool: Closable) -> None:
    _open.discard(pool)


def _close_all() -> None:
    global exiting
    exiting = True
    end([process for pool in list(_open) for process in pool.surrender()])


_inherited: list[object] = []


def _after_fork() -> None:
    # They are kept, not freed: freeing a pinned batch that they hold would call CUDA.
    _inherited.extend([*_open, *_unkillable])
    _open.clear()
    _unkillable.clear()


os.register_at_fork(after_in_child=_after_fork)
