"""A worker process from its first instruction to its last: signals, the lifeline, and the exit."""

import contextlib
import faulthandler
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from functools import partial
from types import BuiltinFunctionType
from typing import NoReturn

from loaderpool._compat import cpython
from loaderpool._errors import explain_limit, is_closed_descriptor
from loaderpool._native import process
from loaderpool._native.board import Abandoned, Board
from loaderpool._native.channel import Channel, wait
from loaderpool._native.memory import Mapping
from loaderpool._protocol import Phase
from loaderpool._random import generators

from . import connections
from . import handover as _handover
from .handover import OUTSIDE_SIGNALS, STACK_SIGNAL, Handover, Inherited
from .open_files import descriptors, files_to_read, has_lock, take_own_offsets
from .serve import Worker

_ALL_SIGNALS = [int(number) for number in signal.valid_signals()]


def main(handover: Handover) -> None:
    board, pid = Board(Mapping(handover.report)), os.getpid()
    worker = Worker(handover, board, Channel(handover.socket, blocking=True))
    try:
        _set_up(handover, board)
        worker.serve()
        board.enter(Phase.LEAVING)
    except Abandoned:
        board.enter(Phase.LEAVING)
    except BaseException as error:
        _die(error, handover, board, pid)
    worker.close()
    cpython.run_exit_functions()
    _flush()
    with contextlib.suppress(OSError):
        if handover.start_method == "fork" and isinstance(os._exit, BuiltinFunctionType) and not _holds_a_lock():
            cpython.replace_last_exit(partial(process.announce_and_exit, board, handover.lifeline))


def _set_up(handover: Handover, board: Board) -> None:
    process.arm_lifeline(handover.lifeline, os.getpid())
    if wait((handover.lifeline,), 0):  # the main process died before the lifeline was armed
        os._exit(1)
    _handover.in_worker = True
    generators.loading.append(None)
    _part_from_parent(handover.inherited)
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            # The same share of the CPU, but a worker that wakes doesn't push the training loop off its core.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    multiprocessing.current_process().daemon = False  # a dataset may start processes
    if handover.start_method.startswith("fork"):
        cpython.forget_exit_functions()  # they are the parent's
    cpython.forget_executors()

    def unwind(*_: object) -> None:
        if board.phase != Phase.LEAVING:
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
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)  # for the new thread to inherit
    with contextlib.suppress(RuntimeError):
        parked = threading.Lock()
        parked.acquire()
        cpython.start_unlisted_thread(partial(_report_stacks, handover, board, parked))
        parked.acquire()  # a fork from C while that thread wants the GIL would hang the child
    signal.pthread_sigmask(signal.SIG_SETMASK, mask - {*OUTSIDE_SIGNALS, STACK_SIGNAL})


def _part_from_parent(inherited: Inherited) -> None:
    files, closed = inherited
    opened = list(descriptors()) if files is None else []
    take_own_offsets(files_to_read(opened, None) if files is None else files)
    connections.close(connections.shared_with_parent(connections.connections(opened)) if closed is None else closed)


def _report_stacks(handover: Handover, board: Board, parked: threading.Lock) -> None:
    """A signal to this thread interrupts no call of the dataset's, and with the GIL no frame changes under it."""
    board.reporter = threading.get_native_id()
    parked.release()
    while signal.sigwait({STACK_SIGNAL}):
        if handover.report.intact():
            faulthandler.dump_traceback(handover.report.fd)


def _holds_a_lock() -> bool:
    """The lock on a file that is also mapped lasts until the process's memory has been freed."""
    for name in os.listdir("/proc/self/fdinfo"):
        with contextlib.suppress(OSError):
            if has_lock(int(name)):
                return True
    return False


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()


def _die(error: BaseException, handover: Handover, board: Board, pid: int) -> NoReturn:
    """Exits with the board as it is, so that the main process can tell where this happened."""
    code = error.code or 0 if isinstance(error, SystemExit) else 1
    try:
        if os.getpid() == pid:  # and not a fork that the dataset made
            if is_closed_descriptor(error):
                board.report_lost_socket()
            explain_limit(error)
            if handover.report.intact():
                os.write(handover.report.fd, "".join(traceback.format_exception(error)).encode(errors="replace"))
        _flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else 1)
