"""A task and its reply."""

cimport cython
from libc.stdint cimport int64_t

# The same numbers, for Python.
Outcome = type("Outcome", (), {"BATCH": BATCH, "FAILED": FAILED, "BROKEN": BROKEN, "ENDED": ENDED, "DIED": DIED})


cdef class Reply:
    """A worker's answer to one task. Its value is the batch or the error."""

    def __init__(self, int worker, int outcome, int64_t number=0):
        self.worker, self.outcome, self.number = worker, outcome, number

    cpdef open(self):
        """The value. If that raises, it may be called again."""
        return self.value

    cpdef fail(self, error):
        """Lets go of the batch, and puts the error in its place."""
        self.outcome, self.value = FAILED, error


@cython.final
@cython.freelist(16)
cdef class Task:
    """One batch to make, from the moment its indices are drawn until it is delivered."""

    def __cinit__(self, int64_t number, int64_t place=0, indices=None, names=None):
        self.number, self.place, self.indices, self.names = number, place, indices, names
        self.worker, self.kills = -1, ()
