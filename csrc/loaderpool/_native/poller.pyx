"""The training process's end of the workers' sockets: sending, and one wait for every answer and exit."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.math cimport ceil
from libc.stdint cimport uint32_t, uint64_t
from posix.unistd cimport read, write

from loaderpool._native.channel cimport Channel
from loaderpool._native.descriptor cimport Descriptor, fail
from loaderpool._native.link cimport Link
from loaderpool._native.messages cimport INLINE, Message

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


@cython.final
@cython.internal
cdef class Peer:
    cdef Channel channel
    cdef Descriptor pidfd
    cdef Link link
    cdef object slabs
    cdef uint64_t token  # even for its socket, and the next number for its pidfd. 0 is the waker's
    cdef bint awaits_room


@cython.final
cdef class Poller:
    """One thread may wait and collect while another sends. The GIL keeps them apart."""

    cdef Descriptor epoll, waker
    cdef dict by_token, by_channel
    cdef uint64_t tokens

    def __cinit__(self):
        cdef int fd = epoll_create1(EPOLL_CLOEXEC)
        if fd < 0:
            fail("epoll_create1", errno)
        self.epoll, self.waker, self.by_token, self.by_channel = Descriptor(fd), event_counter(), {}, {}
        self.control(EPOLL_CTL_ADD, self.waker, EPOLLIN, 0)

    cdef int control(self, int operation, Descriptor file, uint32_t events, uint64_t token) except -1:
        cdef epoll_event event
        event.events, event.data.u64 = events, token
        if epoll_ctl(self.epoll.fd, operation, file.fd, &event) < 0 and operation != EPOLL_CTL_DEL:
            fail("epoll_ctl", errno)
        return 0

    def watch(self, Channel channel not None, Descriptor pidfd, Link link not None, slabs):
        """`slabs.receive` gets each of the worker's answers that concerns a slab."""
        cdef Peer peer = Peer.__new__(Peer)
        self.tokens += 2
        peer.channel, peer.pidfd, peer.link, peer.slabs, peer.token = channel, pidfd, link, slabs, self.tokens
        self.control(EPOLL_CTL_ADD, channel.socket, EPOLLIN, peer.token)
        if pidfd is not None:
            self.control(EPOLL_CTL_ADD, pidfd, EPOLLIN, peer.token + 1)
        self.by_token[peer.token] = self.by_channel[channel] = peer

    def send(self, Channel channel not None, Message message not None):
        """Never waits. What doesn't fit the socket is sent by a later `collect`."""
        cdef Peer peer = self.by_channel.get(channel)
        if peer is not None:
            channel.send(message)
            self.watch_backlog(peer)

    cdef int watch_backlog(self, Peer peer) except -1:
        if peer.awaits_room != (len(peer.channel.outbox) > 0):
            peer.awaits_room = not peer.awaits_room
            self.control(EPOLL_CTL_MOD, peer.channel.socket, EPOLLIN | EPOLLOUT * peer.awaits_room, peer.token)
        return 0

    def wait(self, double seconds):
        cdef epoll_event[MOST_READY] events
        cdef int found, reason
        with nogil:
            found = epoll_wait(self.epoll.fd, events, MOST_READY, <int>ceil(max(0.0, seconds) * 1000))
            reason = errno
        if found < 0 and reason != EINTR:
            fail("epoll_wait", reason)
        if found <= 0:
            PyErr_CheckSignals()
        return [events[i].data.u64 for i in range(found)]

    def wake(self):
        cdef uint64_t one = 1
        if self.waker.intact() and write(self.waker.fd, &one, 8) < 0:
            fail("write", errno)

    def collect(self, list ready not None):
        """The replies that have come, given what `wait` returned. A worker's last one is its death."""
        cdef list replies = []
        cdef uint64_t token, count
        cdef Peer peer
        for token in ready:
            peer = self.by_token.get(token & ~(<uint64_t>1))
            if peer is None:
                if token == 0 and self.waker.intact() and read(self.waker.fd, &count, 8) < 0:
                    continue
            elif token & 1:
                replies += self.unwatch(peer.channel)
            else:
                if peer.awaits_room:
                    peer.channel.flush()
                    self.watch_backlog(peer)
                self.read_answers(peer, False, replies)
                if peer.channel.ended:
                    replies += self.unwatch(peer.channel)
        return replies

    cdef int read_answers(self, Peer peer, bint drain, list replies) except -1:
        cdef Message answer
        for answer in peer.channel.receive(drain):
            if answer.slab != INLINE or answer.trimmed:
                peer.slabs.receive(answer)
            replies.append(peer.link.reply_from(answer))
        return 0

    cpdef list unwatch(self, Channel channel):
        """For a worker that has ended: its last replies and its death, or nothing if those have been given."""
        cdef Peer peer = self.by_channel.pop(channel, None)
        cdef list replies = []
        if peer is None:
            return replies
        self.by_token.pop(peer.token, None)
        self.control(EPOLL_CTL_DEL, channel.socket, 0, 0)
        if peer.pidfd is not None:
            self.control(EPOLL_CTL_DEL, peer.pidfd, 0, 0)
        self.read_answers(peer, True, replies)
        replies.append(peer.link.death())
        return replies

    def stop(self):
        """Nothing more is sent or collected, and a `wait` returns."""
        self.by_token, self.by_channel = {}, {}
        self.wake()

    def close(self):
        self.epoll.close()
        self.waker.close()
