"""Rows of a column that lies in many pieces, as Arrow's do."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from loaderpool._native.rows cimport words_of

import numpy as np

from loaderpool._native.rows import Irregular

cnp.import_array()


@cython.final
cdef class Chunks:
    """`open(number)` gives a chunk's values, contiguous, and where each row starts and the last one ends among them.

    With None for those offsets, the rows just follow each other. A chunk is opened when it is first needed.
    """

    cdef object open, ends, dtype
    cdef tuple shape
    cdef list opened

    def __cinit__(self, open, list lengths not None, dtype, tuple shape not None):
        self.open, self.ends, self.dtype, self.shape = open, np.cumsum(lengths, dtype=np.int64), dtype, shape
        self.opened = [None] * len(lengths)

    cdef tuple chunk(self, Py_ssize_t number, int64_t length):
        values, offsets = self.open(number)
        if not (type(values) is np.ndarray and values.dtype == self.dtype and values.flags.c_contiguous):
            raise ValueError("a chunk's values must be a contiguous array of the column's dtype")
        if offsets is not None and not (type(offsets) is np.ndarray and offsets.shape == (length + 1,)):
            raise ValueError("a chunk needs an offset for each row, and one for its end")
        if offsets is not None and not (offsets.dtype in (np.int32, np.int64) and offsets.flags.c_contiguous):
            raise ValueError("offsets must be contiguous, and of 32 or 64 bits")
        self.opened[number] = values, offsets
        return self.opened[number]

    def take(self, rows):
        cdef Py_ssize_t i, low, high, middle, count = len(rows), chunks = len(self.opened)
        cdef int64_t *wanted = words_of(rows, count)
        cdef int64_t *ends = words_of(self.ends, chunks)
        cdef cnp.ndarray values, offsets, result = np.empty((count, *self.shape), self.dtype)
        cdef int64_t row, first, start, stop, itemsize = result.itemsize, size = result.size // max(count, 1)
        cdef char *to = <char *>cnp.PyArray_DATA(result)
        cdef const char *bounds
        for i in range(count):
            row, low, high = wanted[i], 0, chunks - 1
            if not (chunks and 0 <= row < ends[high]):
                raise Irregular("an index leaves its table")
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if ends[middle] <= row else (low, middle)
            first = ends[low - 1] if low else 0
            values, offsets = <tuple>self.opened[low] or self.chunk(low, ends[low] - first)
            row -= first
            if offsets is None:
                start, stop = row * size, (row + 1) * size
            else:
                bounds = <char *>cnp.PyArray_DATA(offsets)
                if cnp.PyArray_ITEMSIZE(offsets) == 4:
                    start, stop = (<const int *>bounds)[row], (<const int *>bounds)[row + 1]
                else:
                    start, stop = (<const int64_t *>bounds)[row], (<const int64_t *>bounds)[row + 1]
            if not (0 <= start <= stop <= cnp.PyArray_SIZE(values) and stop - start == size):
                raise Irregular("the rows of a column differ in length")
            memcpy(to + i * size * itemsize, <char *>cnp.PyArray_DATA(values) + start * itemsize, size * itemsize)
        return result
