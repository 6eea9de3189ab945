from libc.stdint cimport int64_t

# The same numbers as Outcome in loaderpool/_common/tasks.py.
cdef enum:
    BATCH, FAILED, BROKEN, ENDED, DIED

# As in loaderpool/_batch/slab_allocator.py and loaderpool/_worker/frames.py.
cdef enum:
    INLINE = -1
    RAW_INDICES = -1

cdef class Reply:
    cdef public int worker, outcome
    cdef public int64_t number, samples, cost, busy_ns, fetch_ns, load_ns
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
