"""The training process's end of the workers' sockets: sending tasks, and one wait for every reply and exit."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.math cimport ceil
from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.unistd cimport read, write

from loaderpool._native.descriptor cimport Descriptor, fail as raise_errno
from loaderpool._native.indices cimport Indices
from loaderpool._native.outline cimport fill_in, is_outline
from loaderpool._native.spans cimport Reader
from loaderpool._native.tasks cimport BATCH, INLINE, RAW_INDICES, Reply, Task

import pickle
from collections import deque

from loaderpool._native.descriptor import event_counter

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLIN, EPOLLOUT
    ctypedef union epoll_data_t:
        uint64_t u64
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int operation, int fd, epoll_event *event)
    int epoll_wait(int epoll, epoll_event *events, int most, int milliseconds)

cdef enum:
    MOST_READY = 64

TASK = 3
LONG_TASK = 24 << 10


cdef class EncodedReply(Reply):
    cdef readonly object message, file
    cdef readonly int64_t size
    cdef object cache, decode

    cpdef open(self):
        cdef Reader reader
        if self.message is not None:
            lend = type(self.message) is not bytes and self.cache.may_lend()
            reader = Reader.__new__(Reader, self.message, self.size, lend)
            self.value = fill_in(reader) if is_outline(reader) else self.decode(self.message, self.size, lend)
            self.message = self.file = None
        return self.value

    cpdef fail(self, error):
        self.message = self.file = None
        Reply.fail(self, error)


@cython.final
cdef class Link:
    cdef readonly int worker
    cdef readonly object channel, unanswered
    cdef public object slabs
    cdef Descriptor pidfd
    cdef uint64_t token  # even for its socket, and the next number for its pidfd
    cdef bint awaits_room

    def __cinit__(self, int worker, channel):
        self.worker, self.channel, self.unanswered = worker, channel, deque()


cdef class Links:
    cdef Descriptor epoll, waker
    cdef dict watched
    cdef uint64_t tokens
    cdef object cache, decode
    cdef public list _links, _held
    cdef public int64_t _generation, _least_cost, _least_slab_cost
    cdef public double _longest_wait

    def __init__(self, cache, decode):
        cdef int fd = epoll_create1(EPOLL_CLOEXEC)
        if fd < 0:
            raise_errno("epoll_create1", errno)
        self.epoll, self.waker = Descriptor(fd), event_counter()
        self.cache, self.decode, self.watched, self._links, self._held = cache, decode, {}, [], []
        self.control(EPOLL_CTL_ADD, self.waker, EPOLLIN, 0)

    cdef int control(self, int operation, Descriptor file, uint32_t events, uint64_t token) except -1:
        cdef epoll_event event
        event.events, event.data.u64 = events, token
        if epoll_ctl(self.epoll.fd, operation, file.fd, &event) < 0 and operation != EPOLL_CTL_DEL:
            raise_errno("epoll_ctl", errno)
        return 0

    def _watch(self, Link link not None, Descriptor pidfd):
        if not link.token:  # never again after its exit, which would be reported twice
            self.tokens += 2
            link.token, link.pidfd, link.awaits_room = self.tokens, pidfd, False
            self.control(EPOLL_CTL_ADD, link.channel.socket, EPOLLIN, link.token)
            if pidfd is not None:
                self.control(EPOLL_CTL_ADD, pidfd, EPOLLIN, link.token + 1)
            self.watched[link.token] = link
        self.watch_backlog(link)

    cdef int watch_backlog(self, Link link) except -1:
        if link.awaits_room != link.channel.backlog and link.token in self.watched:
            link.awaits_room = not link.awaits_room
            self.control(EPOLL_CTL_MOD, link.channel.socket, EPOLLIN | EPOLLOUT * link.awaits_room, link.token)
        return 0

    def _unwatch(self, Link link not None, list replies not None):
        if self.watched.pop(link.token, None) is None:
            return False
        self.control(EPOLL_CTL_DEL, link.channel.socket, 0, 0)
        if link.pidfd is not None:
            self.control(EPOLL_CTL_DEL, link.pidfd, 0, 0)
        self.read_frames(link, link.channel.receive(drain=True), replies)
        return True

    def _stop_watching(self):
        self.watched, self._held = {}, []
        self.wake()

    def _close_files(self):
        self.epoll.close()
        self.waker.close()

    def submit(self, int worker, Task task not None):
        self._send(worker, task, self._generation)

    cpdef _send(self, int worker, Task task, int64_t generation):
        cdef Link link = self._links[worker]
        if type(task.indices) is Indices and len((<Indices>task.indices).data) <= LONG_TASK:
            body, size, file = (<Indices>task.indices).data, RAW_INDICES, None
        else:
            body, size, file = (b"", 0, None) if task.indices is None else self._pack(task.indices, link)
        link.unanswered.append((generation, task))
        omit = pickle.dumps(dict.fromkeys(task.omit)) if task.omit else b""
        words = generation, task.number, task.place, task.one_by_one, task.wants_snapshot, size
        link.channel.send(TASK, words, body, omit, file)
        self.watch_backlog(link)

    def wait(self, double seconds):
        cdef epoll_event[MOST_READY] events
        cdef int found, reason
        if self._longest_wait:
            seconds = min(seconds, self._longest_wait)
        with nogil:
            found = epoll_wait(self.epoll.fd, events, MOST_READY, <int>ceil(max(0.0, seconds) * 1000))
            reason = errno
        if found < 0 and reason != EINTR:
            raise_errno("epoll_wait", reason)
        if found <= 0:
            PyErr_CheckSignals()
        return [events[i].data.u64 for i in range(found)]

    def wake(self):
        cdef uint64_t one = 1
        if self.waker.intact() and write(self.waker.fd, &one, 8) < 0:
            raise_errno("write", errno)

    def collect(self, list ready not None):
        cdef list replies = []
        cdef uint64_t token, count
        cdef Link link
        if self._held or self._longest_wait:
            self._collect_rare(replies)
        for token in ready:
            link = self.watched.get(token & ~(<uint64_t>1))
            if link is None:
                if token == 0 and self.waker.intact() and read(self.waker.fd, &count, 8) < 0:
                    continue
            elif token & 1:
                self._on_exit(link, replies)
            else:
                if link.awaits_room:
                    link.channel.flush()
                    self.watch_backlog(link)
                self.read_frames(link, link.channel.receive(), replies)
                if link.channel.ended:
                    self._on_exit(link, replies)
        return replies

    cdef int read_frames(self, Link link, list frames, list replies) except -1:
        cdef Reply reply
        cdef EncodedReply batch
        cdef int64_t generation, slab, size
        cdef Task task
        for frame in frames:
            if frame.kind == BATCH:
                reply = batch = EncodedReply.__new__(EncodedReply)
            else:
                reply = Reply.__new__(Reply)
            reply.worker, reply.outcome, reply.cost = link.worker, frame.kind, self._least_cost
            words = <tuple>frame.words
            generation, reply.number, slab, size, reply.samples, trimmed = words[:6]
            reply.busy_ns, reply.fetch_ns, reply.load_ns = words[6:]
            if reply.outcome != BATCH:
                reply.value = pickle.loads(frame.body) if frame.body else None
            elif slab == INLINE:
                batch.message, batch.size, batch.cost = frame.body, size, max(size, self._least_cost)
            else:
                batch.message, batch.file = link.slabs.lease(slab, frame.descriptor, size)
                batch.size, batch.cost = size, max(size, self._least_slab_cost)
            if reply.outcome == BATCH:
                batch.cache, batch.decode = self.cache, self.decode
            if frame.notes:
                reply.notes = pickle.loads(frame.notes)
            # Until now the worker may have been reading the slab of another's reply, even for an earlier epoch.
            while link.unanswered:
                sent_in, task = link.unanswered.popleft()
                if sent_in == generation and task.number == reply.number:
                    break
            if trimmed:
                link.slabs.sweep()
            if generation == self._generation:
                replies.append(reply)
            else:
                self._on_other_epoch(generation, reply)
        return 0
