from libc.stdint cimport int64_t

from loaderpool._native.messages cimport Message
from loaderpool._native.tasks cimport Reply

cdef class Link:
    cdef readonly int worker
    cdef readonly object unanswered
    cdef readonly bint is_dead
    cdef object encode, decode, may_lend
    cdef int64_t least_cost, least_slab_cost
    cpdef Reply reply_from(self, Message answer)
    cpdef Reply death(self)
