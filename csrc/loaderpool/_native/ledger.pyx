"""The account of numbered batches as they are drawn and delivered, with a short way to draw ordinary ones."""

cimport cython
from libc.stdint cimport int64_t

from loaderpool._native.indices cimport IndexReader, Indices, as_indices
from loaderpool._native.tasks cimport Task

import sys
from array import array
from zlib import crc32

from numpy import ndarray

ABRIDGED = 1 << 32  # is set in a digest's second number once there has been a long key

cdef enum:
    LONG_KEY = 16
    SPREAD = 8  # about so many of a long key's indices count

cdef object new_tuple = tuple.__new__
cdef bint little_endian = sys.byteorder == "little"  # as the digest is defined
cdef bytes ONE = (1).to_bytes(8, "little")


cpdef tuple extend_by_long_key(tuple digest, key):
    """For a batch of one key that holds many integers, of which a few count. None for any other key."""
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


@cython.final
cdef class Ledger:
    """`head` is the Mark up to which batches have been drawn. `waiting` has the undelivered ones' numbers, each with
    the mark before it, and `done` the spans of those that were delivered before a resume.
    """

    cdef readonly object head
    cdef readonly dict waiting
    cdef readonly list done
    cdef IndexReader reader
    cdef object sizer
    cdef bint digests

    def __cinit__(self, head, list done not None):
        self.head, self.waiting, self.done = head, {}, done

    def read_from(self, IndexReader reader, sizer=None, bint digests=False):
        """From now on, `sizer.batch_size` plain ints of `reader` make a batch. With no `sizer`, one key does."""
        self.reader, self.sizer, self.digests = reader if little_endian else None, sizer, digests

    def pull(self):
        """The reader's next task. None leaves it to the caller to draw, and whatever is unusual stays in the reader."""
        task = None
        while task is None:
            drawn = self.draw()
            if drawn is None:
                break
            task = self.enter(drawn)
        return task

    cdef tuple draw(self):
        if self.reader is None:
            return None
        cdef Py_ssize_t count = 1 if self.sizer is None else self.sizer.batch_size
        taken = self.reader.take(count)
        cdef Indices indices = as_indices(taken)
        cdef tuple head = <tuple>self.head
        if indices is not None and indices.count == count > 0:
            digest = (crc32(indices.data, head[2][0]), head[2][1]) if self.digests else head[2]
            return indices[0] if self.sizer is None else indices, indices, head[1], self.after(count, digest)
        if self.sizer is None and self.digests and indices is None and type(taken[0]) in (list, ndarray):
            key, digest = taken[0], extend_by_long_key(head[2], taken[0])
            if digest is not None:
                key = key.copy()  # the sampler may reuse it
                return key, [key], head[1], self.after(1, digest)
        self.reader.put_back(taken)
        return None

    cdef after(self, Py_ssize_t count, digest):
        cdef tuple head = <tuple>self.head
        return new_tuple(type(self.head), (head[0] + 1, head[1] + count, digest, head[3], head[4], head[5], head[6]))

    cpdef enter(self, tuple drawn):
        """Moves the head past a batch. Returns its task, unless it is done."""
        indices, names, place, after = drawn
        cdef int64_t number = self.head[0]
        if self.done and number >= self.done[0][0]:
            self.head, self.done = after, [span for span in self.done if span[1] > number + 1]
            return None
        self.waiting[number], self.head = self.head, after
        return Task.__new__(Task, number, place, indices, names)

    def delivered(self, Task task not None, notes):
        del self.waiting[task.number]
