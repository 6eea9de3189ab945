"""Mappings of memory files, slabs, and the leases that keep a slab from being reused."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.mman cimport MADV_REMOVE, madvise, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport _SC_PAGE_SIZE, sysconf

from loaderpool._native.descriptor cimport Descriptor, fail

import numpy as np

cdef extern from "slab.h" nogil:
    enum: LP_SLAB_HEADER, LP_SLAB_FREE, LP_SLAB_BUSY, LP_SLAB_GONE
    int lp_slab_state(const char *base)
    void lp_slab_set_state(char *base, int state)
    char *lp_map(int fd, size_t size)
    void lp_prefault(char *base, size_t size)
    void lp_count_forks()
    uint64_t lp_forks()
    int lp_pid()

HEADER = LP_SLAB_HEADER
FREE = LP_SLAB_FREE
BUSY = LP_SLAB_BUSY
GONE = LP_SLAB_GONE

lp_count_forks()


cdef int own_pid() noexcept:
    return lp_pid()


def pid():
    return lp_pid()


cdef class Region:
    """Writable memory that lasts as long as this object."""

    # NumPy collapses .base chains, so the owner under a batch must not itself be an array.

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.data, self.size, False, flags)

    cdef void share(self) noexcept:
        """Called before arrays over this memory are handed to the user."""


cdef class Copy(Region):
    """Of a message that has come from elsewhere, in this process's own memory."""

    cdef object memory

    def __cinit__(self, const unsigned char[::1] source not None):
        # NumPy's allocator asks for huge pages, which makes fresh memory several times cheaper to fill.
        cdef unsigned char[::1] memory = np.empty(source.shape[0] + LP_SLAB_HEADER, np.uint8)
        self.memory, self.size = memory, source.shape[0]
        self.data = <char *>&memory[0] + (-<uintptr_t>&memory[0]) % LP_SLAB_HEADER  # aligned as in a slab
        if self.size:
            with nogil:
                memcpy(self.data, &source[0], self.size)


cdef class Mapping(Region):
    # Python's mmap would hold a second descriptor for as long as a batch is kept.

    def __cinit__(self, Descriptor file not None):
        cdef struct_stat status
        if fstat(file.fd, &status) < 0:
            fail("fstat", errno)
        self.base = lp_map(file.fd, status.st_size)
        if self.base == NULL:
            fail("mmap", errno)
        self.data, self.size, self.length = self.base, status.st_size, status.st_size

    def prefault(self):
        with nogil:
            lp_prefault(self.base, self.length)

    def __dealloc__(self):
        if self.base != NULL:
            munmap(self.base, self.length)


cdef class Slab(Mapping):
    """A mapping that starts with a state which the worker and the main process share."""

    cdef bint leased, shared
    cdef Py_ssize_t faulted

    def __cinit__(self, Descriptor file not None):
        if self.size < LP_SLAB_HEADER:
            raise ValueError("the file is too short to be a slab")
        self.data += LP_SLAB_HEADER
        self.size -= LP_SLAB_HEADER

    @property
    def state(self):
        return LP_SLAB_GONE if self.base == NULL else lp_slab_state(self.base)

    @state.setter
    def state(self, int state):
        if self.base != NULL:
            lp_slab_set_state(self.base, state)

    def claim(self, Py_ssize_t size):
        """Worker: marks it busy, and maps its first `size` bytes ahead of the writes."""
        self.state = LP_SLAB_BUSY
        size = min(size, self.size)
        if size > self.faulted:
            self.faulted = size
            with nogil:
                lp_prefault(self.base, LP_SLAB_HEADER + size)

    def empty(self):
        """Worker: gives a free slab's pages back to the system."""
        cdef size_t page = sysconf(_SC_PAGE_SIZE)  # the first one holds the state
        if self.base != NULL and self.length > page:
            madvise(self.base + page, self.length - page, MADV_REMOVE)
        self.faulted = 0

    def reclaim(self):
        """Main process: frees it if a worker that has ended left it busy."""
        if self.state == LP_SLAB_BUSY and not self.leased:
            self.state = LP_SLAB_FREE

    def unmap_unless_shared(self):
        """Forked child: lets go of it, unless a batch that the user holds points into it."""
        if self.base != NULL and not self.shared:
            munmap(self.base, self.length)
            self.base = self.data = NULL
            self.size = 0


cdef class Tally:
    """Counts the leases that lie under batches which users hold."""

    cdef readonly Py_ssize_t count, size


@cython.no_gc
cdef class Lease(Region):
    """The first `size` bytes of a busy slab, which is freed when this object dies."""

    # It ends in __dealloc__, since torch and NumPy give a buffer export back long before they are done.
    cdef Slab slab
    cdef Tally tally
    cdef int owner
    cdef uint64_t forks

    def __cinit__(self, Slab slab not None, Py_ssize_t size, Tally tally not None):
        if not 0 <= size <= slab.size or slab.leased or slab.state != LP_SLAB_BUSY:
            raise ValueError("a reply names memory that its worker doesn't hold")
        self.slab, self.tally, self.owner = slab, tally, lp_pid()
        self.data, self.size = slab.data, size
        slab.leased = True

    cdef void share(self) noexcept:
        if not self.slab.shared:
            self.slab.shared = True
            self.forks = lp_forks()
            self.tally.count += 1
            self.tally.size += self.size

    def __dealloc__(self):
        if self.slab is None:
            return
        cdef bint forked = self.slab.shared and self.forks != lp_forks()
        if self.slab.shared:
            self.tally.count -= 1
            self.tally.size -= self.size
        self.slab.leased = self.slab.shared = False
        if self.owner == lp_pid() and self.slab.base != NULL:
            # A child may still be reading a batch that was held across a fork.
            lp_slab_set_state(self.slab.base, LP_SLAB_GONE if forked else LP_SLAB_FREE)
