from libc.stdint cimport int64_t

from loaderpool._native.tasks cimport Reply, Task

cdef class Scheduler:
    cdef int workers, depth, turn, retired
    cdef bint balanced, in_order
    cdef int64_t budget, gathered, base, window
    cdef readonly int64_t undelivered
    cdef list queues
    cdef int *loads
    cdef char *is_off
    cdef object line
    cpdef int pick(self) noexcept
    cpdef add(self, Task task, int worker)
    cpdef finish(self, Reply reply)
    cpdef Task pop(self)
    cpdef set_depth(self, int depth)
    cpdef widen_window(self)
    cpdef retire(self, int worker)
