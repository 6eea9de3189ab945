cdef int own_pid() noexcept

cdef class Region:
    cdef char *data
    cdef readonly Py_ssize_t size
    cdef void share(self) noexcept

cdef class Mapping(Region):
    cdef char *base
    cdef size_t length
