"""The account of numbered batches as they are drawn and delivered, with a short way to draw ordinary ones."""

from libc.stdint cimport int64_t

from loaderpool._native.indices cimport IndexReader, Indices, as_indices
from loaderpool._native.tasks cimport Task

import sys
from array import array
from zlib import crc32

from numpy import ndarray

ABRIDGED = 1 << 32

cdef enum:
    LONG_KEY = 16
    SPREAD = 8  # about so many of a long key's indices count

cdef object new_tuple = tuple.__new__
cdef bint little_endian = sys.byteorder == "little"  # as the digest is defined
cdef bytes ONE = (1).to_bytes(8, "little")


cpdef tuple extend_by_long_key(tuple digest, key):
    cdef bint is_array = type(key) is not list and type(key) is not tuple
    if (is_array and not (getattr(key, "ndim", 0) == 1 and hasattr(key, "tolist"))) or len(key) <= LONG_KEY:
        return None
    some = key[::len(key) // SPREAD]
    some = some.tolist() if is_array else some
    try:
        words = array("q", some)
    except (TypeError, OverflowError):
        return None
    if not little_endian:
        words.byteswap()
    return crc32(ONE, digest[0]), crc32(words, digest[1] + len(key)) | ABRIDGED


cdef class Ledger:
    cdef public bint exhausted
    cdef public object _head
    cdef public dict _waiting
    cdef public list _done
    cdef IndexReader reader
    cdef object sizer
    cdef bint digests

    def _draw_quickly(self, IndexReader reader, sizer, bint digests):
        self.reader, self.sizer, self.digests = reader if little_endian else None, sizer, digests

    cdef tuple draw(self):
        if self.reader is None:
            return self._draw()
        cdef Py_ssize_t count = 1 if self.sizer is None else self.sizer.batch_size
        taken = self.reader.take(count)
        cdef Indices indices = as_indices(taken)
        cdef tuple head = <tuple>self._head
        if indices is not None and indices.count == count > 0:
            digest = (crc32(indices.data, head[2][0]), head[2][1]) if self.digests else head[2]
            return indices.items[0] if self.sizer is None else indices, indices, head[1], self.after(count, digest)
        if self.sizer is None and self.digests and indices is None and type(taken[0]) in (list, ndarray):
            key, digest = taken[0], extend_by_long_key(head[2], taken[0])
            if digest is not None:
                key = key.copy()  # the sampler may reuse it
                return key, [key], head[1], self.after(1, digest)
        self.reader.put_back(taken)
        return self._draw()

    cdef after(self, Py_ssize_t count, digest):
        cdef tuple head = <tuple>self._head
        return new_tuple(type(self._head), (head[0] + 1, head[1] + count, digest, head[3], head[4], head[5], head[6]))

    def pull(self):
        cdef int64_t number
        cdef bint wanted
        while not self.exhausted:
            try:
                drawn = self.draw()
            except Exception as error:
                self._stop_at(error)
                return None
            if drawn is None:
                return None
            indices, names, place, after = drawn
            number = self._head[0]
            wanted = not self._done or number < self._done[0][0]
            if wanted:
                self._waiting[number] = self._head
            self._head = after
            if wanted:
                return Task.__new__(Task, number, place, indices, names)
            self._done = [span for span in self._done if span[1] > number + 1]
        return None

    def delivered(self, Task task not None, notes):
        del self._waiting[task.number]
