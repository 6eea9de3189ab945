from libc.stdint cimport int64_t

from loaderpool._native.leaves cimport lp_view

cdef bint wrap_around(int64_t *indices, Py_ssize_t count, int64_t size) noexcept
cdef void look_up(int64_t *indices, Py_ssize_t count, const lp_view *entries) noexcept
cdef int64_t *words_of(rows, Py_ssize_t count) except NULL
cdef bint copy_rows(char *to, int to_code, const lp_view *column, int code, const int64_t *rows, Py_ssize_t count,
                    int64_t batch_size) except -1
