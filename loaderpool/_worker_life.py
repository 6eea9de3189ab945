"""A worker process from its first instruction to its last: signals, the lifeline, and the exit."""

import atexit
import contextlib
import errno
import faulthandler
import fcntl
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from loaderpool import _handover
from loaderpool._errors import explain_limit
from loaderpool._handover import OUTSIDE_SIGNALS, STACK_SIGNAL, Handover
from loaderpool._native import process
from loaderpool._native.board import Abandoned, Board
from loaderpool._native.channel import Channel, wait
from loaderpool._native.memory import Mapping
from loaderpool._protocol import Stage
from loaderpool._worker import Worker


def main(handover: Handover) -> None:
    board, pid = Board(Mapping(handover.report)), os.getpid()
    try:
        _set_up(handover, board)
        Worker(handover, board, Channel(handover.socket, blocking=True)).serve()
        board.stage = Stage.LEAVING
    except Abandoned:
        board.stage = Stage.LEAVING
    except BaseException as error:
        _die(error, handover, board, pid)
    # The interpreter's own exit comes later or, after a fork, not at all.
    for stop_executors in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_executors()
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    _flush()


def _set_up(handover: Handover, board: Board) -> None:
    process.arm_lifeline(handover.lifeline, os.getpid())
    if wait((handover.lifeline,), 0):  # the main process died before the lifeline was armed
        os._exit(1)
    _handover.in_worker = True
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            # The same share of the CPU, but a worker that wakes doesn't push the training loop off its core.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    multiprocessing.current_process().daemon = False  # a dataset may start processes
    if handover.start_method != "spawn":
        atexit._clear()  # they are the parent's
    # So are these. A worker forked from an executor's thread would join itself at exit.
    for module, registry in ("thread", "_threads_queues"), ("process", "_threads_wakeups"):
        if executors := sys.modules.get(f"concurrent.futures.{module}"):
            getattr(executors, registry).clear()

    def unwind(*_: object) -> None:
        if board.stage != Stage.LEAVING:
            raise Abandoned

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, unwind)
    faulthandler.disable()
    process.install_worker_handlers(board, handover.main_pid, handover.survived_signals)
    # faulthandler writes the stack, then calls our handler.
    fcntl.fcntl(handover.report.fd, fcntl.F_SETFL, os.O_APPEND)
    faulthandler.enable(handover.report.fd)
    faulthandler.register(STACK_SIGNAL, handover.report.fd)
    process.add_signal_stack()  # faulthandler sets up its own only once, perhaps on another thread of the parent
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*OUTSIDE_SIGNALS, STACK_SIGNAL})


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()


def _die(error: BaseException, handover: Handover, board: Board, pid: int) -> NoReturn:
    """Exits with the board as it is, so that the main process can tell where this happened."""
    code = error.code or 0 if isinstance(error, SystemExit) else 1
    try:
        if os.getpid() == pid:  # and not a fork that the dataset made
            if isinstance(error, OSError) and error.errno in (errno.EBADF, errno.ENOTSOCK):
                board.report_lost_socket()
            explain_limit(error)
            if handover.report.intact():
                os.write(handover.report.fd, "".join(traceback.format_exception(error)).encode(errors="replace"))
        _flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else 1)
