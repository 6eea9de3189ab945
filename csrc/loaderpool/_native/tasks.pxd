from libc.stdint cimport int64_t

cdef enum:  # a reply's outcome
    BATCH
    FAILED  # this batch raised
    BROKEN  # the worker can make no batch at all
    ENDED  # its stream has no more
    DIED  # the answer to no task: the worker is gone

cdef class Reply:
    cdef public int worker, outcome
    cdef public int64_t generation, number, samples
    cdef public int64_t cost  # of keeping it, against the pool's budget
    cdef public int64_t busy_ns, fetch_ns, load_ns  # all of the worker's time, its fetching, and that with collating
    cdef public object notes, value
    cdef object __weakref__
    cpdef open(self)
    cpdef fail(self, error)

cdef class Task:
    cdef public int64_t number
    cdef public int64_t place  # of its first sample in the epoch
    cdef public object indices  # or another worker's Reply, whose value stands for them
    cdef public object names  # what messages call its samples. A stream's have none
    cdef public int worker
    cdef public Reply reply
    cdef public bint wants_snapshot  # of the stream's own state, whatever it costs
    cdef public bint one_by_one  # try each sample alone first, to find the one that kills workers
    cdef public tuple kills  # the offsets at which workers have died
    cdef public object omit  # the offsets to leave out, each with its error
