cimport numpy as cnp
from libc.stdint cimport int64_t

cdef class Chunks:
    cdef object open, ends, dtype
    cdef int64_t *totals  # those of `ends`
    cdef int64_t size  # of a row, where there are no offsets
    cdef tuple shape
    cdef list opened
    cdef tuple chunk(self, Py_ssize_t number, int64_t length)
    cdef cnp.ndarray span(self, int64_t row, int64_t *start, int64_t *stop)
    cdef int64_t word(self, int64_t row) except? -1
