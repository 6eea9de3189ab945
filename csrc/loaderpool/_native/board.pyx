"""The board on which a worker says what it is doing, and the per-sample loop that keeps it current."""

cimport cython
from libc.stdint cimport int64_t

from loaderpool._native.clock cimport now
from loaderpool._native.memory cimport Region, own_pid

from threading import get_native_id

SIZE = sizeof(lp_board)
MAX_THREADS = LP_MAX_THREADS


class Abandoned(BaseException):
    """The main process no longer wants the task in hand."""


@cython.final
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
        """Raises SystemExit in a fork of the worker that has strayed into our code, and would write on its slabs."""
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
    def phase(self):
        return self.fields.phase

    cpdef void enter(self, int64_t phase) noexcept:
        self.fields.phase = phase

    @property
    def steps(self):
        return self.fields.steps

    @steps.setter
    def steps(self, int64_t steps):
        self.fields.steps = steps

    @property
    def reporter(self):
        return self.fields.reporter

    @reporter.setter
    def reporter(self, int64_t thread):
        self.fields.reporter = thread

    cpdef start_task(self, int64_t generation, int64_t number):
        self.fields.steps += 1
        self.fields.generation, self.fields.task = generation, number
        self.fields.slots[0].offset = -1
        self.check_wanted()
        self.fields.phase = LP_FETCH

    @property
    def signal(self):
        return self.fields.signal

    @property
    def finished(self):
        return bool(self.fields.finished)

    @property
    def lost_socket(self):
        return self.fields.lost_socket != 0

    def report_lost_socket(self):
        self.fields.lost_socket = 1

    def read(self):
        """The phase, the task's generation and number, the steps, and the offsets of the samples being fetched.

        After a crash, the offset is the crashed thread's if it had one.
        """
        # The worker may be running, and a sample of one task must not be taken for another's.
        for _ in range(100):
            steps = self.fields.steps
            seen = self.fields.phase, (self.fields.generation, self.fields.task), steps, self.suspects()
            if steps == self.fields.steps:
                break
        return seen

    cdef list suspects(self):
        cdef lp_slot slot
        cdef list offsets = []
        for i in range(LP_MAX_THREADS + 1):
            slot = self.fields.slots[i]
            if slot.thread and slot.offset >= 0:
                if slot.thread == self.fields.crashed_thread:
                    return [slot.offset]
                offsets.append(slot.offset)
        return sorted(offsets)


@cython.final
cdef class Lane:
    """One thread's place on the board. After an exception, `offset` names the sample that raised, or is -1."""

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

    cpdef begin_batch(self):
        """Forgets the batch before, which may have failed or been abandoned."""
        self.slot.offset = -1
        if self.slow:
            self.slow = []
        if self.tripwire is not None:
            self.tripwire.check()

    cdef double enter(self, int64_t offset) except -1:
        self.board.check_wanted()
        if self.tripwire is not None:
            self.tripwire.check()
        self.board.fields.phase = LP_FETCH
        self.slot.offset = offset
        return now()

    cdef int leave(self, double started) except -1:
        cdef double seconds = now() - started
        self.board.check_owner()
        self.fetching += seconds
        if seconds > self.slow_from:
            self.slow.append((seconds, self.slot.offset))
        self.slot.offset = -1
        return 0

    cpdef fetch(self, dataset, key, int64_t offset):
        cdef double started = self.enter(offset)
        sample = dataset[key]
        self.leave(started)
        return sample

    def fetch_run(self, dataset, list keys not None, add):
        cdef Py_ssize_t offset
        for offset in range(len(keys)):
            sample = self.fetch(dataset, keys[offset], offset)
            self.board.fields.phase = LP_COLLATE
            add(sample)
            # The allocator can then give the next sample the same, warm memory.
            sample = None

    def read_run(self, iterator, Py_ssize_t count, add):
        """Returns how many it read, which is less than `count` at the iterator's end."""
        cdef Py_ssize_t offset
        cdef double started
        self.taken = 0
        for offset in range(count):
            started = self.enter(offset)
            # The lane stands for "no more", since no stream can hold it.
            sample = next(iterator, self)
            if sample is self:
                self.slot.offset = -1
                return offset
            self.taken += 1
            self.leave(started)
            self.board.fields.phase = LP_COLLATE
            add(sample)
            sample = None
        return count
