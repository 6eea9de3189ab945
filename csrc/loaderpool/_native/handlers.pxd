from libc.stdint cimport uint64_t

cdef uint64_t note_handlers_below(int stop) except? 0
