"""Owned descriptors, which sit at high numbers and are closed in forked children.

Each is opened and registered without releasing the GIL, so no other thread can fork in between.
"""

from libc.errno cimport errno
from libc.stdint cimport int64_t, uintptr_t
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open as open_path
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close as close_fd, dup, ftruncate, pipe

import os

cdef extern from "<sys/socket.h>":
    enum: AF_UNIX, AF_INET, AF_INET6, SOCK_STREAM, SOCK_CLOEXEC, SOL_SOCKET, SO_TYPE
    ctypedef unsigned int socklen_t
    struct sockaddr:
        pass
    struct sockaddr_storage:
        int ss_family
    int getpeername(int fd, sockaddr *address, socklen_t *size)
    int getsockopt(int fd, int level, int name, void *value, socklen_t *size)
    int socketpair(int domain, int kind, int protocol, int *fds)

cdef extern from "<sys/eventfd.h>":
    enum: EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int count, int flags)

cdef extern from "fdpass.h":
    int lp_fd_move_high(int fd)

cdef extern from "slab.h":
    int lp_memfd(const char *name)
    void lp_seal_size(int fd)

cdef extern from "process.h":
    int lp_pidfd_open(int pid)

# Addresses and not references, so that an unused descriptor still closes itself.
cdef set registry = set()


cdef int fail(str call, int number) except -1:
    raise OSError(number, f"{call}: {os.strerror(number)}")


cdef class Descriptor:
    """Owns `fd`, and may move it to another number. Forked children close it unless `inherit` is set."""

    def __cinit__(self, int fd, bint inherit=False):
        cdef struct_stat status
        self.fd = -1
        if fstat(fd, &status) < 0:
            fail("fstat", errno)
        self.device, self.inode = status.st_dev, status.st_ino
        self.fd = lp_fd_move_high(fd)
        if not inherit:
            registry.add(<uintptr_t><void *>self)

    def __dealloc__(self):
        self.close()

    cpdef bint intact(self) noexcept:
        """Whether the number still stands for the file that it was opened on."""
        cdef struct_stat status
        if self.fd < 0 or fstat(self.fd, &status) < 0:
            return False
        return status.st_dev == self.device and status.st_ino == self.inode

    cpdef void close(self) noexcept:
        if self.fd < 0:
            return
        # If other code has closed our number, it may be someone else's file by now.
        if self.intact():
            close_fd(self.fd)
        self.fd = -1
        if registry is not None:
            registry.discard(<uintptr_t><void *>self)

    def duplicate(self):
        return opened("dup", dup(self.fd))

    def fix_size(self, int64_t size):
        """Sets a memory file's size and seals it."""
        if ftruncate(self.fd, size) < 0:
            fail("ftruncate", errno)
        lp_seal_size(self.fd)


cdef Descriptor opened(str call, int fd, bint inherit=False):
    if fd < 0:
        fail(call, errno)
    return Descriptor(fd, inherit)


def socket_pair():
    cdef int[2] fds
    if socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) < 0:
        fail("socketpair", errno)
    return Descriptor(fds[0]), Descriptor(fds[1])


def pipe_pair():
    cdef int[2] fds
    if pipe(fds) < 0:
        fail("pipe", errno)
    return Descriptor(fds[0]), Descriptor(fds[1])


def event_counter():
    return opened("eventfd", eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))


def memory_file(bytes name, bint inherit=False):
    return opened("memfd_create", lp_memfd(name), inherit)


def page_map():
    return opened("open", open_path(b"/proc/self/pagemap", O_RDONLY | O_CLOEXEC))


def process_handle(int pid):
    return opened("pidfd_open", lp_pidfd_open(pid))


def family_of_connection(int fd):
    """0 unless it is a connected TCP socket. A Python socket around it could make it non-blocking."""
    cdef sockaddr_storage peer
    cdef int kind
    cdef socklen_t peer_size = sizeof(peer), kind_size = sizeof(kind)
    if getpeername(fd, <sockaddr *>&peer, &peer_size) < 0 or getsockopt(fd, SOL_SOCKET, SO_TYPE, &kind, &kind_size) < 0:
        return 0
    return peer.ss_family if kind == SOCK_STREAM and peer.ss_family in (AF_INET, AF_INET6) else 0


def close_inherited(keep):
    cdef uintptr_t address
    cdef list addresses = list(registry)
    cdef list inherited = []
    for address in addresses:
        # Making the lists may have run the garbage collector.
        if address in registry:
            inherited.append(<object><void *>address)
    for descriptor in inherited:
        if descriptor not in keep:
            descriptor.close()
