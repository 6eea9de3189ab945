"""The board on which a worker says what it is doing, and the per-sample loop that keeps it current."""

from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from loaderpool._native.memory cimport Region, own_pid

from threading import get_native_id

SIZE = sizeof(lp_board)
MAX_THREADS = LP_MAX_THREADS


class Abandoned(BaseException):
    pass


cdef inline double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef class Board:
    def __cinit__(self, Region shared=None):
        if shared is None:
            self.memory = bytearray(sizeof(lp_board))
            self.fields = <lp_board *><char *>self.memory
        elif shared.size < <Py_ssize_t>sizeof(lp_board):
            raise ValueError("the memory is too small for a board")
        else:
            self.memory, self.fields, self.owner = shared, <lp_board *>shared.data, own_pid()

    cpdef check_owner(self):
        if self.owner and self.owner != own_pid():
            raise SystemExit(1)

    cdef int check_wanted(self) except -1:
        self.check_owner()
        if self.fields.stop or self.fields.generation < self.fields.oldest_wanted:
            raise Abandoned
        return 0

    @property
    def stop(self):
        return self.fields.stop != 0

    def request_stop(self):
        self.fields.stop = 1

    def abandon_before(self, int64_t generation):
        self.fields.oldest_wanted = generation

    @property
    def stage(self):
        return self.fields.stage

    @stage.setter
    def stage(self, int64_t stage):
        self.fields.stage = stage

    @property
    def task(self):
        return self.fields.generation, self.fields.task

    def start_task(self, int64_t generation, int64_t number):
        self.fields.generation, self.fields.task = generation, number
        self.fields.slots[0].offset = -1
        self.check_wanted()
        self.fields.stage = LP_FETCH

    @property
    def signal(self):
        return self.fields.signal

    @property
    def lost_socket(self):
        return self.fields.lost_socket != 0

    def report_lost_socket(self):
        self.fields.lost_socket = 1

    def suspects(self):
        cdef lp_slot slot
        cdef list offsets = []
        for i in range(LP_MAX_THREADS + 1):
            slot = self.fields.slots[i]
            if slot.thread and slot.offset >= 0:
                if slot.thread == self.fields.crashed_thread:
                    return [slot.offset]
                offsets.append(slot.offset)
        return sorted(offsets)


cdef class Cursor:
    cdef Board board
    cdef lp_slot *slot
    cdef public double slow_from
    cdef readonly list slow

    def __cinit__(self, Board board not None, int slot):
        if not 0 <= slot <= LP_MAX_THREADS:
            raise IndexError(slot)
        self.board, self.slot, self.slow = board, &board.fields.slots[slot], []
        self.slot.offset = -1
        self.slot.thread = get_native_id()

    @property
    def offset(self):
        return self.slot.offset

    @offset.setter
    def offset(self, int64_t offset):
        self.slot.offset = offset

    cdef inline double enter(self, int64_t offset) except -1:
        self.board.check_wanted()
        self.board.fields.stage = LP_FETCH
        self.slot.offset = offset
        return now()

    cdef inline int leave(self, double started) except -1:
        cdef double seconds = now() - started
        self.board.check_owner()
        if seconds > self.slow_from:
            self.slow.append((seconds, self.slot.offset))
        self.slot.offset = -1
        return 0

    cpdef fetch(self, dataset, key, int64_t offset):
        cdef double started = self.enter(offset)
        sample = dataset[key]
        self.leave(started)
        return sample

    def fetch_run(self, dataset, list keys not None, Py_ssize_t start, Py_ssize_t stop, add):
        cdef Py_ssize_t offset
        for offset in range(start, stop):
            sample = self.fetch(dataset, keys[offset], offset)
            self.board.fields.stage = LP_COLLATE
            add(sample)
            # The allocator can then give the next sample the same, warm memory.
            sample = None

    def read_run(self, iterator, Py_ssize_t count, add):
        cdef Py_ssize_t offset
        cdef double started
        for offset in range(count):
            started = self.enter(offset)
            # The cursor stands for "no more", since no stream can hold it.
            sample = next(iterator, self)
            if sample is self:
                self.slot.offset = -1
                return offset
            self.leave(started)
            self.board.fields.stage = LP_COLLATE
            add(sample)
            sample = None
        return count
