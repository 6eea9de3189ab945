from libc.stdint cimport int64_t

from loaderpool._native.tasks cimport Reply

cdef class Totals:
    cdef public int64_t batches, samples
    cdef readonly int64_t fetch_ns, load_ns
    cdef readonly list busy_ns  # by worker
    # In seconds: the loop's wait in `next()`, the part of it before the first batch, and the time that the order took.
    cdef public double waited, first_wait, sampling
    cdef double started
    cpdef double elapsed(self) noexcept
    cpdef add_time(self, Reply reply)
