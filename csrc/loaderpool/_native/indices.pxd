from libc.stdint cimport int64_t

cdef enum:  # what each index is, for the dataset
    PLAIN_INT, NUMPY_INT, TENSOR_INT, KINDS

cdef class Indices:
    cdef readonly bytes data
    cdef readonly int kind
    cdef int64_t *items
    cdef Py_ssize_t count
    cpdef list tolist(self)

cdef class IndexReader:
    cdef object items, block
    cdef list kept
    cdef bint in_blocks, ended
    cdef Py_ssize_t used
    cpdef take(self, Py_ssize_t count)
    cdef Indices take_from_blocks(self, Py_ssize_t count)
    cdef put_back(self, taken)

cdef Indices new_indices(Py_ssize_t count)
cpdef Indices as_indices(values)
cdef int read_index(value, int64_t *index) noexcept
