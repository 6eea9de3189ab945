"""A task's way through a worker process: from its message, through the fetcher, to the answer on the socket."""

cimport cython
from libc.stdint cimport int64_t

from loaderpool._native.board cimport LP_IDLE, LP_PICKLE, Board
from loaderpool._native.channel cimport Channel
from loaderpool._native.clock cimport now_ns
from loaderpool._native.indices cimport Indices
from loaderpool._native.messages cimport RAW_INDICES, Message
from loaderpool._native.outline cimport outline
from loaderpool._native.tasks cimport BATCH, Task

import pickle

from loaderpool._native.memory import Slab


@cython.final
cdef class TaskRunner:
    """Call `make`, and then `send`. If `make` raises, call `give_up` in between. It keeps the board and the times."""

    cdef Board board
    cdef Channel channel
    cdef object slabs, encode, decode
    cdef int64_t started, loaded, sending

    def __cinit__(self, Board board not None, Channel channel not None, slabs, encode, decode):
        self.board, self.channel, self.slabs, self.encode, self.decode = board, channel, slabs, encode, decode

    def make(self, Message request not None, fetcher):
        """The answer, with the batch in its body or in a slab."""
        cdef Task task = Task.__new__(Task, request.number, request.place)
        cdef Message answer = request.answer(BATCH, b"")
        self.started = now_ns()
        task.one_by_one, task.wants_snapshot = request.one_by_one, request.wants_snapshot
        task.omit = pickle.loads(request.notes) if request.notes else None
        self.board.start_task(request.generation, task.number)
        batch = fetcher.load(task, self.indices_of(request))
        self.board.check_owner()
        self.board.fields.phase, self.loaded = LP_PICKLE, now_ns()
        encoded = outline(batch) or self.encode(batch)  # the first is quicker, and serves for plain containers
        answer.slab, answer.size, answer.body, answer.descriptor = self.slabs.pack(encoded)
        answer.samples = fetcher.samples
        return answer

    cdef indices_of(self, Message request):
        packed = request.body
        if request.descriptor is not None:
            packed = Slab(request.descriptor)
            request.descriptor.close()
        if request.size <= RAW_INDICES:
            words = packed if type(packed) is bytes else bytes(memoryview(packed))
            return Indices.__new__(Indices, words, RAW_INDICES - request.size)
        return self.decode(packed, request.size) if request.size else None

    def give_up(self):
        """Frees the slab that the batch was being written to."""
        self.slabs.cancel()
        self.loaded = now_ns()

    def send(self, Message answer not None, int64_t fetch_ns):
        answer.trimmed = self.slabs.tick()
        cdef int64_t packed = now_ns()
        answer.load_ns = self.loaded - self.started
        answer.fetch_ns = min(fetch_ns, answer.load_ns)
        answer.busy_ns = packed - self.started + self.sending  # an answer can't hold the time of its own sending
        self.channel.send(answer)
        self.board.fields.phase, self.sending = LP_IDLE, now_ns() - packed
