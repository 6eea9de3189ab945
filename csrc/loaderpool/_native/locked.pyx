"""The pool of page-locked buffers behind `Loader(pin_memory=True)`. The GIL guards it."""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint64_t

from loaderpool._native.descriptor cimport fail
from loaderpool._native.memory cimport Region

cdef extern from "pinned.h" nogil:
    ctypedef struct lp_buffer:
        char *data
        int lock_errno
    ctypedef struct lp_buffer_pool:
        pass
    lp_buffer *lp_buffer_reuse(lp_buffer_pool *pool, size_t size)
    lp_buffer *lp_buffer_create(size_t size)
    void lp_buffer_recycle(lp_buffer_pool *pool, lp_buffer *buffer)
    void lp_buffer_destroy(lp_buffer *buffer)
    void lp_buffer_pool_tick(lp_buffer_pool *pool, uint64_t age)


cdef class LockedPool:
    cdef lp_buffer_pool pool
    cdef readonly bint closed
    cdef readonly int lock_errno  # why `mlock` first failed, or 0

    def take(self, Py_ssize_t size):
        cdef int reason
        if size < 0:
            raise ValueError("negative size")
        cdef LockedLease lease = LockedLease.__new__(LockedLease)
        cdef lp_buffer *buffer = lp_buffer_reuse(&self.pool, size)
        if buffer == NULL:
            with nogil:
                buffer = lp_buffer_create(size)
                reason = errno
            if buffer == NULL:
                fail("mmap", reason)
            self.lock_errno = self.lock_errno or buffer.lock_errno
        lease.pool, lease.buffer, lease.data, lease.size = self, buffer, buffer.data, size
        return lease

    def tick(self, uint64_t age):
        """Unmaps the buffers that have been free for more than `age` ticks."""
        lp_buffer_pool_tick(&self.pool, age)

    def close(self):
        """Unmaps the free buffers now, and the leased ones as they come back."""
        self.closed = True
        lp_buffer_pool_tick(&self.pool, 0)

    def __dealloc__(self):
        lp_buffer_pool_tick(&self.pool, 0)


@cython.no_gc
cdef class LockedLease(Region):
    cdef LockedPool pool
    cdef lp_buffer *buffer

    def __dealloc__(self):
        if self.buffer == NULL:
            return
        if self.pool.closed:
            lp_buffer_destroy(self.buffer)
        else:
            lp_buffer_recycle(&self.pool.pool, self.buffer)
