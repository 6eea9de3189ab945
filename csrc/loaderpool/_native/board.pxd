from libc.stdint cimport int64_t

cdef extern from "board.h":
    enum: LP_MAX_THREADS, LP_FETCH, LP_COLLATE
    ctypedef struct lp_slot:
        int64_t thread, offset
    ctypedef struct lp_board:
        int64_t stop, oldest_wanted, stage, generation, task, signal, crashed_thread, lost_socket
        lp_slot *slots

cdef class Board:
    cdef lp_board *fields
    cdef object memory
    cdef int owner
    cpdef check_owner(self)
    cdef int check_wanted(self) except -1
