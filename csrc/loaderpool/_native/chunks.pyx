"""Rows of a column that lies in many pieces, as Arrow's do."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from loaderpool._native.rows cimport words_of

from math import prod

import numpy as np

from loaderpool._native.rows import Irregular

cnp.import_array()


@cython.final
cdef class Chunks:
    """`open(number)` gives a chunk's values, contiguous, and where each row starts and the last one ends among them.

    With None for those offsets, the rows just follow each other. A chunk is opened when it is first needed.
    """

    def __cinit__(self, open, list lengths not None, dtype, tuple shape not None):
        self.open, self.ends, self.dtype, self.shape = open, np.cumsum(lengths, dtype=np.int64), dtype, shape
        self.totals = <int64_t *>cnp.PyArray_DATA(self.ends)
        self.size, self.opened = prod(shape), [None] * len(lengths)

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

    cdef cnp.ndarray span(self, int64_t row, int64_t *start, int64_t *stop):
        """The values of the row's chunk, and where it lies among them."""
        cdef Py_ssize_t middle, low = 0, high = len(self.opened) - 1
        cdef cnp.ndarray values, offsets
        cdef const char *bounds
        if not (high >= 0 and 0 <= row < self.totals[high]):
            raise Irregular("an index leaves its table")
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.totals[middle] <= row else (low, middle)
        cdef int64_t first = self.totals[low - 1] if low else 0
        values, offsets = <tuple>self.opened[low] or self.chunk(low, self.totals[low] - first)
        row -= first
        if offsets is None:
            start[0], stop[0] = row * self.size, (row + 1) * self.size
        else:
            bounds = <char *>cnp.PyArray_DATA(offsets)
            if cnp.PyArray_ITEMSIZE(offsets) == 4:
                start[0], stop[0] = (<const int *>bounds)[row], (<const int *>bounds)[row + 1]
            else:
                start[0], stop[0] = (<const int64_t *>bounds)[row], (<const int64_t *>bounds)[row + 1]
        if not 0 <= start[0] <= stop[0] <= cnp.PyArray_SIZE(values):
            raise Irregular("a row leaves its column")
        return values

    cdef int64_t word(self, int64_t row) except? -1:
        cdef int64_t start, stop, word
        values = self.span(row, &start, &stop)
        if stop - start != 1 or cnp.PyArray_ITEMSIZE(values) != 8:
            raise ValueError("expected a column of words")
        memcpy(&word, <char *>cnp.PyArray_DATA(values) + 8 * start, 8)
        return word

    def take(self, rows):
        cdef Py_ssize_t i, count = len(rows)
        cdef int64_t *wanted = words_of(rows, count)
        cdef cnp.ndarray values, result = np.empty((count, *self.shape), self.dtype)
        cdef int64_t start, stop, itemsize = result.itemsize, size = self.size
        cdef char *to = <char *>cnp.PyArray_DATA(result)
        for i in range(count):
            values = self.span(wanted[i], &start, &stop)
            if stop - start != size:
                raise Irregular("the rows of a column differ in length")
            memcpy(to + i * size * itemsize, <char *>cnp.PyArray_DATA(values) + start * itemsize, size * itemsize)
        return result
