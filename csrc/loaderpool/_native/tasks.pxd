from libc.stdint cimport int64_t

cdef enum:  # a reply's outcome
    BATCH
    FAILED  # this batch raised
    BROKEN  # the worker can make no batch at all
    ENDED  # its stream has no more
    DIED  # the answer to no task: the worker is gone

cdef class Reply:
    cdef public int worker, outcome
    cdef public int64_t generation, number, samples, cost, busy_ns, fetch_ns, load_ns
    cdef public object notes, value
    cpdef open(self)
    cpdef fail(self, error)

cdef class Task:
    cdef public int64_t number, place
    cdef public int worker
    cdef public bint one_by_one, wants_snapshot
    cdef public object indices, names, omit
    cdef public tuple kills
    cdef public Reply reply
