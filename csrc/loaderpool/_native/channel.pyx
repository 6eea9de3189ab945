"""Messages over a Unix stream socket, each with at most one descriptor, and waiting for them."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EBADF, ECONNRESET, EINTR, EPIPE, errno
from libc.math cimport ceil
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memmove
from posix.uio cimport iovec

from loaderpool._native.descriptor cimport Descriptor, fail
from loaderpool._native.messages cimport WORDS, Message

from collections import deque

cdef extern from "<poll.h>" nogil:
    enum: POLLIN, POLLNVAL
    struct pollfd:
        int fd
        short events
        short revents
    int poll(pollfd *fds, unsigned long count, int milliseconds)

cdef extern from "<sys/socket.h>":
    enum: SHUT_RDWR
    int shutdown(int fd, int how)

cdef extern from "fdpass.h" nogil:
    ssize_t lp_send(int socket, iovec *parts, int count, int fd, bint block)
    ssize_t lp_receive(int socket, char *into, size_t size, int *fd)

cdef enum:
    READ_SIZE = 65536

cdef struct Header:
    int64_t has_descriptor, body_size, notes_size
    int64_t[WORDS] words
    uint64_t check

cdef int64_t MAX_PART = <int64_t>1 << 48


class FrameError(RuntimeError):
    pass


cdef uint64_t checksum(const Header *header) noexcept:
    cdef uint64_t total = 1
    cdef size_t i
    for i in range(sizeof(Header) // 8 - 1):
        total = (total ^ (<const uint64_t *>header)[i]) * 0x100000001b3ULL
    return total


cdef class Channel:
    def __cinit__(self, Descriptor socket not None, bint blocking):
        self.socket, self.blocking = socket, blocking
        self.arrived, self.outbox = deque(), deque()

    def __dealloc__(self):
        free(self.inbox)

    @property
    def backlog(self):
        """Whether a non-blocking channel has output left for `flush`."""
        return len(self.outbox) > 0

    cpdef send(self, Message message):
        """Sending to a peer that has gone is no error."""
        cdef Header header
        cdef iovec[3] parts
        cdef ssize_t sent = 0
        if message is None or message.body is None or message.notes is None:
            raise TypeError("only a message of bytes can be sent")
        cdef bytes body = message.body, notes = message.notes
        cdef Descriptor descriptor = message.descriptor
        if descriptor is not None and not descriptor.intact():
            fail("sendmsg", EBADF)
        header.has_descriptor, header.body_size, header.notes_size = descriptor is not None, len(body), len(notes)
        memcpy(header.words, &message.kind, sizeof(header.words))
        header.check = checksum(&header)
        parts[0].iov_base, parts[0].iov_len = &header, sizeof(Header)
        parts[1].iov_base, parts[1].iov_len = <char *>body, len(body)
        parts[2].iov_base, parts[2].iov_len = <char *>notes, len(notes)
        if not self.outbox:
            sent = self.write(parts, 3, descriptor)
        if sent == <ssize_t>sizeof(Header) + len(body) + len(notes):
            return
        data = b"".join([PyBytes_FromStringAndSize(<char *>&header, sizeof(Header)), body, notes])
        # The descriptor travels with the first byte, and its owner may close it before that leaves.
        self.outbox.append([data, sent, descriptor.duplicate() if descriptor is not None and not sent else None])
        self.flush()

    cpdef flush(self):
        cdef iovec part
        cdef bytes data
        cdef ssize_t done, sent
        while self.outbox:
            entry = self.outbox[0]
            data, done, descriptor = entry
            part.iov_base, part.iov_len = <char *>data + done, len(data) - done
            sent = self.write(&part, 1, descriptor)
            if sent == 0:
                return
            if done + sent == len(data):
                self.outbox.popleft()
            else:
                entry[1], entry[2] = done + sent, None

    cdef ssize_t write(self, iovec *parts, int count, Descriptor descriptor) except -1:
        cdef int i, reason, fd = -1 if descriptor is None else descriptor.fd
        cdef ssize_t sent
        while True:
            if self.blocking:
                with nogil:
                    sent = lp_send(self.socket.fd, parts, count, fd, True)
                    reason = errno
            else:
                # The GIL is what keeps a sending and a flushing thread apart.
                sent = lp_send(self.socket.fd, parts, count, fd, False)
                reason = errno
            if sent >= 0:
                return sent
            if reason == EAGAIN:
                return 0
            if reason == EPIPE or reason == ECONNRESET:
                # Nobody is listening. The reading side reports that, after any messages still queued.
                sent = 0
                for i in range(count):
                    sent += parts[i].iov_len
                return sent
            if reason != EINTR:
                fail("sendmsg", reason)
            if self.blocking:
                PyErr_CheckSignals()

    cpdef list receive(self, bint drain=False, double seconds=-1):
        """The whole messages that have come. A blocking channel returns none only at its end, or after `seconds`."""
        cdef list messages = []
        cdef ssize_t got
        while not self.ended:
            if self.blocking and not self.await_input(seconds):
                break
            got = self.read()
            self.parse(messages)
            if self.blocking:
                if messages:
                    break
            elif got == 0 or (got < READ_SIZE // 2 and not drain):
                break
        return messages

    cdef bint await_input(self, double seconds) except -1:
        # A thread asleep in recvmsg is also woken, in vain, whenever the peer reads what it sent.
        cdef pollfd readable
        cdef int found, milliseconds = -1 if seconds < 0 else <int>(seconds * 1000)
        readable.fd, readable.events = self.socket.fd, POLLIN
        with nogil:
            found = poll(&readable, 1, milliseconds)
        if found < 0:
            PyErr_CheckSignals()
        return found != 0

    cdef ssize_t read(self) except -1:
        cdef int fd, reason
        cdef ssize_t got
        self.make_room()
        got = lp_receive(self.socket.fd, self.inbox + self.stop, self.capacity - self.stop, &fd)
        reason = errno
        if got > 0:
            self.stop += got
            if fd >= 0:
                self.arrived.append(Descriptor(fd))
            return got
        if got == 0 or reason == ECONNRESET:
            self.ended = True
        elif reason == EINTR:
            PyErr_CheckSignals()
        elif reason != EAGAIN:
            fail("recvmsg", reason)
        return 0

    cdef int make_room(self) except -1:
        # The inbox grows with the bytes that have come, never with a length that a header claims.
        cdef size_t held = self.stop - self.start
        cdef size_t capacity = self.capacity
        cdef char *inbox
        if self.start:
            memmove(self.inbox, self.inbox + self.start, held)
            self.start, self.stop = 0, held
        if held == 0:
            capacity = READ_SIZE
        elif 2 * (capacity - held) < <size_t>READ_SIZE:
            capacity *= 2
        if capacity != self.capacity:
            inbox = <char *>realloc(self.inbox, capacity)
            if inbox == NULL:
                raise MemoryError
            self.inbox, self.capacity = inbox, capacity
        return 0

    cdef int parse(self, list messages) except -1:
        cdef Header header
        cdef Message message
        cdef char *body
        cdef size_t size
        while self.stop - self.start >= sizeof(Header):
            memcpy(&header, self.inbox + self.start, sizeof(Header))
            if not (
                header.check == checksum(&header)
                and 0 <= header.body_size < MAX_PART
                and 0 <= header.notes_size < MAX_PART
                and (not header.has_descriptor or self.arrived)
            ):
                raise FrameError("A loaderpool socket held a damaged frame. Did other code write to its descriptor?")
            size = sizeof(Header) + header.body_size + header.notes_size
            if self.stop - self.start < size:
                break
            body = self.inbox + self.start + sizeof(Header)
            message = Message.__new__(Message)
            memcpy(&message.kind, header.words, sizeof(header.words))
            message.body = PyBytes_FromStringAndSize(body, header.body_size)
            message.notes = PyBytes_FromStringAndSize(body + header.body_size, header.notes_size)
            if header.has_descriptor:
                message.descriptor = self.arrived.popleft()
            messages.append(message)
            self.start += size
        return 0

    def hang_up(self):
        # Unlike close(), this reaches the peer even if some process has inherited our end.
        if self.socket.intact():
            shutdown(self.socket.fd, SHUT_RDWR)

    def close(self):
        self.socket.close()
        self.arrived.clear()
        self.outbox.clear()


def wait(tuple watched not None, double seconds):
    """The descriptors that can be read. A signal ends the wait early.

    One that is closed, before the wait or during it, is never among them.
    """
    cdef Py_ssize_t i, count = len(watched)
    cdef int found, reason, milliseconds = <int>ceil(max(0.0, seconds) * 1000)
    cdef list ready = []
    cdef pollfd *fds = <pollfd *>malloc(sizeof(pollfd) * (count + 1))
    if fds == NULL:
        raise MemoryError
    try:
        for i in range(count):
            fds[i].fd, fds[i].events = (<Descriptor?>watched[i]).fd, POLLIN
        with nogil:
            found = poll(fds, count, milliseconds)
            reason = errno
        if found < 0:
            if reason != EINTR:
                fail("poll", reason)
            PyErr_CheckSignals()
            return ready
        for i in range(count):
            if (<Descriptor>watched[i]).fd < 0:
                continue  # another thread has closed it meanwhile, and its number may be some other file's
            if fds[i].revents & POLLNVAL:
                fail("poll", EBADF)
            if fds[i].revents:
                ready.append(watched[i])
        return ready
    finally:
        free(fds)
