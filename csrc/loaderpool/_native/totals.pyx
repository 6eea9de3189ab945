"""The figures of one iterator that change with every batch."""

cimport cython
from libc.stdint cimport int64_t

from loaderpool._native.clock cimport now
from loaderpool._native.tasks cimport Reply


@cython.final
cdef class Totals:
    def __cinit__(self, int workers):
        self.busy_ns, self.started = [0] * workers, now()

    cpdef double elapsed(self) noexcept:
        """Seconds since it was made."""
        return now() - self.started

    cpdef add_time(self, Reply reply):
        """Of work that was under way as the epoch began, only the part since then counts."""
        cdef double room = self.elapsed() * 1e9 - <int64_t>self.busy_ns[reply.worker]
        cdef double share = max(0.0, min(1.0, room / reply.busy_ns))
        self.busy_ns[reply.worker] += <int64_t>(share * reply.busy_ns)
        self.fetch_ns += <int64_t>(share * reply.fetch_ns)
        self.load_ns += <int64_t>(share * reply.load_ns)
