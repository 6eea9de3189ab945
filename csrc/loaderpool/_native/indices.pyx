"""A batch's indices as plain words, which stay so from the sampler to the gather, and reading them from a sampler."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from importlib import import_module

import numpy as np

cnp.import_array()

TENSORS, NUMPY_INTS = TENSOR_INT, NUMPY_INT

cdef object int64 = np.int64


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Indices:
    """Stands for a list of ints, of NumPy's int64, or of such tensors with no axis. `data` holds them as words."""

    def __cinit__(self, bytes data not None, int kind=PLAIN_INT):
        self.data, self.items, self.count, self.kind = data, <int64_t *><char *>data, len(data) // 8, kind

    def __len__(self):
        return self.count

    def __getitem__(self, where):
        if type(where) is int and 0 <= where < self.count:
            if self.kind == PLAIN_INT:
                return self.items[<Py_ssize_t>where]
            return Indices(self.data[8 * where : 8 * where + 8], self.kind).tolist()[0]
        return self.tolist()[where]

    def __iter__(self):
        return iter(self.tolist())

    cpdef list tolist(self):
        if self.kind == PLAIN_INT:
            return [self.items[i] for i in range(self.count)]
        words = np.frombuffer(self.data, int64).copy()
        return list(words if self.kind == NUMPY_INT else import_module("torch").from_numpy(words).unbind())


cdef Indices new_indices(Py_ssize_t count):
    return Indices.__new__(Indices, PyBytes_FromStringAndSize(NULL, 8 * count))


cdef int read_index(value, int64_t *index) noexcept:
    """Returns its kind, or -1 unless it is an int of 64 bits or NumPy's."""
    cdef int overflow = 0
    if type(value) is int:
        index[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
        return -1 if overflow else PLAIN_INT
    if type(value) is not int64:
        return -1
    cnp.PyArray_ScalarAsCtype(value, index)
    return NUMPY_INT


cpdef Indices as_indices(values):
    """For a list of nothing but plain ints, or of nothing but NumPy's."""
    cdef Py_ssize_t i
    cdef int kind
    if type(values) is Indices:
        return values
    if type(values) is not list:
        return None
    cdef Indices indices = new_indices(len(<list>values))
    for i, value in enumerate(<list>values):
        kind = read_index(value, &indices.items[i])
        if kind < 0 or (i and kind != indices.kind):
            return None
        indices.kind = kind
    return indices


@cython.final
cdef class IndexReader:
    """Reads an iterator of indices, or with `in_blocks` of int64 arrays or Indices."""

    def __cinit__(self, items, bint in_blocks=False):
        self.items, self.in_blocks = items, in_blocks

    cpdef take(self, Py_ssize_t count):
        """Fewer than `count` only at the end."""
        cdef list taken = []
        if self.kept is not None:
            kept, self.kept = self.kept[0], None
            return kept
        if self.in_blocks:
            return self.take_from_blocks(count)
        while len(taken) < count and not self.ended:
            # The reader stands for "no more", since no sampler can hold it.
            item = next(self.items, self)
            self.ended = item is self
            if not self.ended:
                taken.append(item)
        return taken

    cdef Indices take_from_blocks(self, Py_ssize_t count):
        cdef list pieces = []
        cdef const int64_t[::1] words
        cdef Py_ssize_t step
        cdef int kind = PLAIN_INT
        cdef Indices block = self.block, piece
        while count and not self.ended:
            if block is None or self.used == block.count:
                fresh = next(self.items, None)
                self.ended, self.used, self.block = fresh is None, 0, None
                if type(fresh) is not Indices and not self.ended:
                    words = fresh
                    fresh = new_indices(words.shape[0])
                    if words.shape[0]:
                        memcpy((<Indices>fresh).items, &words[0], 8 * words.shape[0])
                self.block = block = fresh
                continue
            step = min(count, block.count - self.used)
            piece = new_indices(step)
            piece.kind = kind = block.kind
            memcpy(piece.items, block.items + self.used, 8 * step)
            self.used, count = self.used + step, count - step
            if not count and not pieces:
                return piece
            pieces.append(piece.data)
        return Indices(b"".join(pieces), kind)

    cdef put_back(self, taken):
        """The next `take` gives it again, whatever its count."""
        self.kept = [taken]
