"""The training process's account of one worker, in any pool: tasks become messages, and answers become replies."""

cimport cython
from libc.stdint cimport int64_t

from loaderpool._native.indices cimport Indices
from loaderpool._native.messages cimport RAW_INDICES, TASK, Message, new_message
from loaderpool._native.outline cimport fill_in, is_outline
from loaderpool._native.spans cimport Reader
from loaderpool._native.tasks cimport BATCH, DIED, Reply, Task

import pickle
from collections import deque


@cython.final
cdef class EncodedReply(Reply):
    """Its batch is decoded when it is first wanted. Dropping it frees its slab."""

    cdef Message packed
    cdef object decode, may_lend

    cpdef open(self):
        cdef Reader reader
        cdef Message packed = self.packed
        if packed is not None:
            lend = type(packed.body) is not bytes and self.may_lend()
            reader = Reader.__new__(Reader, packed.body, packed.size, lend)
            self.value = fill_in(reader) if is_outline(reader) else self.decode(packed.body, packed.size, lend)
            self.packed = None
        return self.value

    cpdef fail(self, error):
        self.packed = None
        Reply.fail(self, error)


cdef class Link:
    """`unanswered` holds a (generation, task) pair for each task that the worker still has, oldest first.

    `may_lend()` says whether a batch may be a view of its slab. A reply costs its size, but at least `least_cost`, or
    in a slab `least_slab_cost`.
    """

    def __cinit__(self, int worker, encode, decode, may_lend, int64_t least_cost, int64_t least_slab_cost):
        self.worker, self.unanswered = worker, deque()
        self.encode, self.decode, self.may_lend = encode, decode, may_lend
        self.least_cost, self.least_slab_cost = least_cost, least_slab_cost

    def message_for(self, Task task not None, int64_t generation):
        """The task is unanswered from now on."""
        cdef Message items, message = new_message(TASK)
        message.generation, message.number, message.place = generation, task.number, task.place
        message.one_by_one, message.wants_snapshot = task.one_by_one, task.wants_snapshot
        if type(task.indices) is Indices:
            message.size, message.body = RAW_INDICES - (<Indices>task.indices).kind, (<Indices>task.indices).data
        elif type(task.indices) is EncodedReply:  # a Feed's items go on as the feeder packed them
            items = (<EncodedReply>task.indices).packed
            if items is None:
                raise ValueError("the items of a task have been let go of")
            message.size, message.descriptor = items.size, items.descriptor
            message.body = bytes(items.body) if items.descriptor is None else b""
        elif task.indices is not None:
            message.body = self.encode(task.indices, "indices").to_bytes()
            message.size = len(message.body)
        if task.omit:
            message.notes = pickle.dumps(dict.fromkeys(task.omit))
        self.unanswered.append((generation, task))
        return message

    cpdef Reply reply_from(self, Message answer):
        """The answer's `body` has to hold its batch by now, even if that came in a slab."""
        cdef Reply reply
        cdef EncodedReply batch
        cdef Task task
        cdef int64_t generation
        if answer.kind == BATCH:
            reply = batch = EncodedReply.__new__(EncodedReply)
            batch.packed, batch.decode, batch.may_lend = answer, self.decode, self.may_lend
        else:
            reply = Reply.__new__(Reply)
            reply.value = pickle.loads(answer.body) if answer.body else None
        reply.worker, reply.outcome, reply.samples = self.worker, answer.kind, answer.samples
        reply.generation, reply.number = answer.generation, answer.number
        reply.busy_ns, reply.fetch_ns, reply.load_ns = answer.busy_ns, answer.fetch_ns, answer.load_ns
        reply.cost = max(answer.size, self.least_cost if answer.descriptor is None else self.least_slab_cost)
        if answer.notes:
            reply.notes = pickle.loads(answer.notes)
        # Abandoned tasks get no answer. They are kept until now, since the worker may have been reading their items.
        while self.unanswered:
            generation, task = self.unanswered.popleft()
            if generation == answer.generation and task.number == answer.number:
                break
        return reply

    cpdef Reply death(self):
        """Notes that the worker has died, and returns the reply that says so."""
        self.is_dead = True
        return Reply(self.worker, DIED)
