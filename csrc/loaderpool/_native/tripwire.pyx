"""Noticing, between any two samples, that some small pieces of memory have changed."""

cimport cython
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.string cimport memcmp


@cython.final
cdef class Tripwire:
    """`on_change` gets the numbers of the memories that differ from now, at each check. It may set a new wire."""

    def __cinit__(self, list memories not None, on_change):
        self.memories, self.on_change = [memoryview(each).cast("B") for each in memories], on_change
        self.copies = [each.tobytes() for each in self.memories]

    cdef int check(self) except -1:
        cdef Py_ssize_t i
        cdef bytes copy
        cdef list changed = None
        for i in range(len(self.copies)):
            copy = self.copies[i]
            if memcmp(PyMemoryView_GET_BUFFER(self.memories[i]).buf, <char *>copy, len(copy)):
                changed = [i] if changed is None else [*changed, i]
        if changed is not None:
            self.on_change(changed)
        return 0
