"""The program's Python signal handlers, known by their code.

A handler often takes itself off before it raises, so they are noted ahead of time, and never forgotten.
"""

from libc.signal cimport SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU
from libc.stdint cimport uint64_t

import _signal
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

cdef enum:
    MOST_WRAPPERS = 16

cdef object getsignal = _signal.getsignal  # signal's own makes an enum of each answer, which takes a microsecond
cdef tuple USUAL = (SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU)
# By address, since equal code may be another function's.
cdef dict codes = {}
cdef dict wrappers = {}


cdef note(handler):
    for _ in range(MOST_WRAPPERS):
        kind = type(handler)
        if kind is BuiltinFunctionType:
            return
        if kind is MethodType:
            handler = handler.__func__
        elif issubclass(kind, partial):
            handler = handler.func
        elif kind is not FunctionType:
            handler = kind.__call__
        elif "__wrapped__" in handler.__dict__:
            code = handler.__code__
            wrappers[<size_t><void *>code] = code
            handler = handler.__wrapped__
        else:
            code = handler.__code__
            codes[<size_t><void *>code] = code
            return


def note_usual_handlers():
    """Quick enough for every batch."""
    for number in USUAL:
        handler = getsignal(number)
        if type(handler) is not int and callable(handler):
            note(handler)


def note_handlers():
    """Remembers those that are installed now. Sets bit n - 1 of the result if signal n has one."""
    cdef uint64_t mask = 0
    cdef int number
    for number in range(1, min(<int>_signal.NSIG, 65)):
        handler = getsignal(number)
        if callable(handler):
            note(handler)
            mask |= <uint64_t>1 << (number - 1)
    return mask


def is_handler(code):
    """Whether it has ever been noted."""
    return <size_t><void *>code in codes


def is_wrapper(code):
    """Whether it is that of a decorator around a handler that has been noted."""
    return <size_t><void *>code in wrappers
