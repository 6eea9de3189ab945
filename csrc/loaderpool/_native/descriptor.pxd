cdef class Descriptor:
    cdef readonly int fd
    cdef unsigned long long device, inode
    cpdef bint intact(self) noexcept
    cpdef void close(self) noexcept

cdef int fail(str call, int number) except -1
