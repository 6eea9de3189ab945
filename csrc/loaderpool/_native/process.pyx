"""Signals, the lifeline and the allocator."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pylifecycle cimport Py_IsInitialized
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.errno cimport errno
from libc.signal cimport SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGSEGV, SIGSYS, SIGTRAP
from libc.stdint cimport uint64_t
from posix.unistd cimport _exit

from loaderpool._native.board cimport Board, lp_board
from loaderpool._native.descriptor cimport Descriptor, fail

import threading

from loaderpool._native.handlers import note_handlers

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void *) except -1, void *argument)

cdef extern from "signals.h":
    uint64_t lp_survived_signals()
    int lp_install_worker_handlers(lp_board *board, int main_pid, uint64_t survived)
    int lp_add_signal_stack()
    void lp_hold_signals(uint64_t mask)
    void lp_release_signals(uint64_t mask)
    bint lp_signal_is_pending(int number)

cdef extern from "process.h" nogil:
    int lp_pidfd_signal(int pidfd, int number)
    int lp_thread_signal(int pid, int thread, int number)
    int lp_arm_lifeline(int read_end, int pid)
    int lp_close_all_but(int fd)
    void lp_keep_heap()
    void lp_trim_heap()

cdef uint64_t INTERRUPT = 1 << (SIGINT - 1)
cdef uint64_t CRASHES = sum([1 << (each - 1) for each in (SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP)])


def survived_signals():
    return lp_survived_signals()


def install_worker_handlers(Board board not None, int main_pid, uint64_t survived):
    Py_INCREF(board)  # the handlers write on it until the process ends
    if lp_install_worker_handlers(board.fields, main_pid, survived) < 0:
        fail("sigaction", errno)


def add_signal_stack():
    if lp_add_signal_stack() < 0:
        fail("sigaltstack", errno)


def signal_through(Descriptor handle not None, int number):
    if lp_pidfd_signal(handle.fd, number) < 0:
        fail("pidfd_send_signal", errno)


def signal_thread(int pid, int thread, int number):
    if lp_thread_signal(pid, thread, number) < 0:
        fail("tgkill", errno)


def arm_lifeline(Descriptor read_end not None, int pid):
    if lp_arm_lifeline(read_end.fd, pid) < 0:
        fail("fcntl", errno)


def announce_and_exit(Board board not None, Descriptor lifeline not None, int code):
    """Like `os._exit`, but tells the main process first, which then needn't wait while the kernel frees the memory."""
    # Files go first, so that their locks are free once the main process goes on. The GIL keeps other threads off them.
    if code == 0 and lifeline.fd > 0 and lifeline.intact() and lp_close_all_but(lifeline.fd) == 0:
        board.fields.finished = 1
        lifeline.close()
    _exit(code)


def keep_heap():
    lp_keep_heap()


def trim_heap():
    with nogil:
        lp_trim_heap()


def hold_interrupt():
    lp_hold_signals(INTERRUPT)


def release_interrupt():
    lp_release_signals(INTERRUPT)


def interrupt_is_held():
    """Whether a Ctrl-C is waiting for the release."""
    return lp_signal_is_pending(SIGINT)


def run_pending_handlers():
    """Compiled code never does so by itself."""
    PyErr_CheckSignals()


def uninterrupted(action):
    """Runs `action`. A Ctrl-C that comes meanwhile is raised afterwards."""
    lp_hold_signals(INTERRUPT)
    try:
        return action()
    finally:
        lp_release_signals(INTERRUPT)


def with_signals_held(action):
    """Runs `action`. No Python signal handler runs meanwhile: each runs afterwards."""
    cdef uint64_t mask = INTERRUPT | (<uint64_t>note_handlers() & ~CRASHES)
    lp_hold_signals(mask)
    try:
        PyErr_CheckSignals()  # one that came just before would run its handler inside the action
        return action()
    finally:
        lp_release_signals(mask)


cdef int raise_now(void *pending) except -1:
    error = <object>pending
    Py_DECREF(error)
    raise error


cdef class Finalizer:
    """Runs `action`, uninterrupted, when it dies. The action must not refer to its owner.

    If it raises, as a signal handler can make it, it is run again, and the exception comes just after the finalizer.
    """

    # A finalizer written in Python would print a signal handler's exception as "Exception ignored", and lose it.
    cdef object action

    def __cinit__(self, action):
        self.action = action

    def __del__(self):
        # Once the interpreter is being torn down, the exit hook has done the work.
        if self.action is None or not Py_IsInitialized():
            return
        lp_hold_signals(INTERRUPT)
        try:
            self.action()
        except BaseException as error:
            self.action()  # the first try may not even have begun
            if threading.get_ident() != threading.main_thread().ident:
                raise
            Py_INCREF(error)
            Py_AddPendingCall(raise_now, <void *>error)
        finally:
            lp_release_signals(INTERRUPT)
