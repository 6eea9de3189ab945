from libc.stdint cimport int64_t

from loaderpool._native.memory cimport Region

cdef struct Trailer:
    int64_t table, structure, largest, has_tensors

cdef class Writer:
    cdef list spans
    cdef dict names
    cdef Trailer trailer
    cdef int64_t table_size
    cdef public bytes structure
    cpdef name(self, value)
    cpdef int64_t lay_out(self, Region region=*, int64_t reserved=*) except -1
    cdef int64_t size(self) except -1
    cdef int write_at(self, char *base) except -1

cdef class Reader:
    cdef object message
    cdef Region lender
    cdef char *base
    cdef Trailer trailer
    cdef dict leaves
    cdef readonly bytes structure
    cpdef leaf(self, name)
    cdef object build(self, int64_t row, object dtype)
