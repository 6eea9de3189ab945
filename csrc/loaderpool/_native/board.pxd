from libc.stdint cimport int64_t

from loaderpool._native.tripwire cimport Tripwire

cdef extern from "board.h":
    enum: LP_MAX_THREADS, LP_IDLE, LP_FETCH, LP_COLLATE, LP_PICKLE
    ctypedef struct lp_slot:
        int64_t thread, offset
    ctypedef struct lp_board:
        int64_t stop, oldest_wanted, phase, generation, task, steps, reporter, signal, crashed_thread, lost_socket
        int64_t finished
        lp_slot *slots

cdef class Board:
    cdef lp_board *fields
    cdef object memory
    cdef int owner
    cdef list suspects(self)
    cpdef start_task(self, int64_t generation, int64_t number)
    cpdef check_owner(self)
    cpdef void enter(self, int64_t phase) noexcept
    cdef int check_wanted(self) except -1

cdef class Lane:
    cdef Board board
    cdef lp_slot *slot
    cdef public double slow_from
    cdef public double fetching  # seconds spent in the dataset. The caller resets it
    cdef readonly list slow  # seconds and offset of each sample that took longer than `slow_from`, since `begin_batch`
    cdef public Py_ssize_t taken  # the items that the latest `read_run` has got
    cdef public Tripwire tripwire  # is checked before each batch and each sample
    cpdef begin_batch(self)
    cdef double enter(self, int64_t offset) except -1
    cdef int leave(self, double started) except -1
    cpdef fetch(self, dataset, key, int64_t offset)
