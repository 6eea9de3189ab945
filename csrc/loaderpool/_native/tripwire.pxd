cdef class Tripwire:
    cdef list memories, copies
    cdef object on_change
    cdef int check(self) except -1
