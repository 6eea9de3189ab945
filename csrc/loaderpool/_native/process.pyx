"""Signals, the lifeline and the allocator."""

cimport cython
from cpython.exc cimport PyErr_SetInterrupt
from cpython.pylifecycle cimport Py_IsInitialized
from cpython.ref cimport Py_INCREF
from libc.errno cimport errno
from libc.stdint cimport uint64_t

from loaderpool._native.board cimport Board, lp_board
from loaderpool._native.descriptor cimport Descriptor, fail

cdef extern from "signals.h":
    uint64_t lp_survived_signals()
    int lp_install_worker_handlers(lp_board *board, int main_pid, uint64_t survived)
    int lp_add_signal_stack()
    void lp_hold_interrupt()
    void lp_release_interrupt()

cdef extern from "process.h" nogil:
    int lp_pidfd_signal(int pidfd, int number)
    int lp_arm_lifeline(int read_end, int pid)
    void lp_keep_heap()
    void lp_trim_heap()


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


def arm_lifeline(Descriptor read_end not None, int pid):
    if lp_arm_lifeline(read_end.fd, pid) < 0:
        fail("fcntl", errno)


def keep_heap():
    lp_keep_heap()


def trim_heap():
    with nogil:
        lp_trim_heap()


def hold_interrupt():
    lp_hold_interrupt()


def release_interrupt():
    lp_release_interrupt()


def uninterrupted(action):
    lp_hold_interrupt()
    try:
        return action()
    finally:
        lp_release_interrupt()


@cython.no_gc
cdef class Guard:
    # A finalizer written in Python would print a Ctrl-C as "Exception ignored", and lose it.
    # Being invisible to the collector keeps the action whole when the guard's owner dies in a cycle.
    cdef object action

    def __cinit__(self, action):
        self.action = action

    def __dealloc__(self):
        cdef bint interrupted = False
        # Once the interpreter is being torn down, the exit hook has done the work.
        if self.action is None or not Py_IsInitialized():
            return
        lp_hold_interrupt()
        try:
            try:
                self.action()
            except KeyboardInterrupt:  # it came just before the hold
                interrupted = True
                self.action()
        finally:
            lp_release_interrupt()
            if interrupted:
                PyErr_SetInterrupt()
