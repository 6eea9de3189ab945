from libc.stdint cimport int64_t

from loaderpool._native.descriptor cimport Descriptor

cdef enum:  # the kinds that go to a worker. They follow the outcomes in tasks.pxd, which come back
    BEGIN = 5
    SLAB, TASK, ABANDON

cdef enum:
    INLINE = 0  # for `slab`
    SINGLE_USE = -1
    RAW_INDICES = -1  # for `size`, less the indices' kind
    WORDS = 13  # the numbers of a Message, which a Channel copies as one block

cdef class Message:
    cdef public int64_t kind, generation, number, place, one_by_one, wants_snapshot
    cdef public int64_t slab, size, samples, trimmed, busy_ns, fetch_ns, load_ns
    cdef public object body
    cdef public bytes notes
    cdef public Descriptor descriptor
    cpdef Message answer(self, int outcome, bytes body)

cdef Message new_message(int kind)
