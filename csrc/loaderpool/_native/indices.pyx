"""A batch's indices as plain words, which stay so from the sampler to the gather, and reading them from a sampler."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from libc.string cimport memcpy


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Indices:
    """Stands for a list of ints. `data` holds them as 64-bit words."""

    def __cinit__(self, bytes data not None):
        self.data, self.items, self.count = data, <int64_t *><char *>data, len(data) // 8

    def __len__(self):
        return self.count

    def __getitem__(self, where):
        if type(where) is int and 0 <= where < self.count:
            return self.items[<Py_ssize_t>where]
        return self.tolist()[where]

    def __iter__(self):
        return iter(self.tolist())

    cpdef list tolist(self):
        return [self.items[i] for i in range(self.count)]


cdef Indices new_indices(Py_ssize_t count):
    return Indices.__new__(Indices, PyBytes_FromStringAndSize(NULL, 8 * count))


cpdef Indices as_indices(values):
    """For a list of nothing but plain ints."""
    cdef Py_ssize_t i
    cdef int overflow = 0
    if type(values) is Indices:
        return values
    if type(values) is not list:
        return None
    cdef Indices indices = new_indices(len(<list>values))
    for i, value in enumerate(<list>values):
        if type(value) is not int:
            return None
        indices.items[i] = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return None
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
            memcpy(piece.items, block.items + self.used, 8 * step)
            self.used, count = self.used + step, count - step
            if not count and not pieces:
                return piece
            pieces.append(piece.data)
        return Indices(b"".join(pieces))

    cdef put_back(self, taken):
        """The next `take` gives it again, whatever its count."""
        self.kept = [taken]
