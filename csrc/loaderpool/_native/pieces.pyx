"""The pieces of documents that make up packed rows, and copying them into a batch.

A target is a contiguous array with a row for each slot. Every copy is checked against the arrays at both of its ends.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from loaderpool._native.chunks cimport Chunks

import operator

import numpy as np

cdef extern from "convert.h" nogil:
    int lp_number_type(char kind, int64_t size)
    bint lp_convert(void *to, int to_type, const void *source, int from_type, int64_t count)

cdef extern from * nogil:
    """
    __attribute__((optimize("tree-vectorize"))) static void count_up(int64_t *to, int64_t count) {
        for (int64_t i = 0; i < count; i++)
            to[i] = i;
    }
    """
    void count_up(int64_t *to, int64_t count)

cnp.import_array()

cdef object memmap = np.memmap, empty = np.empty

cdef enum:
    PADDING = -1

cdef struct Piece:
    int64_t document, length  # of the whole document
    int64_t start, count, to


cdef inline bint is_flat(value):
    return (type(value) is cnp.ndarray or type(value) is memmap) and cnp.PyArray_NDIM(value) == 1


cdef bint copy(cnp.ndarray target, int64_t to, cnp.ndarray values, int64_t start, int64_t count) except -1:
    """False unless the values are plain, and have the target's dtype or are narrower integers."""
    cdef cnp.dtype given = values.descr, wanted = target.descr
    cdef int from_type = lp_number_type(given.kind, given.itemsize)
    if not (cnp.PyArray_ISCARRAY_RO(values) and 0 <= start <= start + count <= cnp.PyArray_SIZE(values)):
        return False
    cdef char *first = <char *>cnp.PyArray_DATA(values) + start * given.itemsize
    cdef char *place = <char *>cnp.PyArray_DATA(target) + to * wanted.itemsize
    if given.kind == wanted.kind and given.itemsize == wanted.itemsize:
        memcpy(place, first, count * given.itemsize)
        return True
    if from_type < 0 or given.kind == b"f" or wanted.kind != b"i" or wanted.itemsize != 8:
        return False
    return lp_convert(place, lp_number_type(b"i", 8), first, from_type, count)


@cython.final
cdef class Pieces:
    """Those of some rows. Empty documents have pieces too, so that each is looked at once in an epoch."""

    cdef Piece *pieces
    cdef Py_ssize_t count, room
    cdef int64_t extent

    def __dealloc__(self):
        free(self.pieces)

    cdef int add(self, int64_t document, int64_t length, int64_t start, int64_t count, int64_t to) except -1:
        cdef void *grown
        if count < 0 or to < 0:
            raise ValueError("the documents' ends are out of order")
        if self.count == self.room:
            grown = realloc(self.pieces, (2 * self.room + 64) * sizeof(Piece))
            if grown == NULL:
                raise MemoryError
            self.pieces, self.room = <Piece *>grown, 2 * self.room + 64
        self.pieces[self.count] = Piece(document, length, start, count, to)
        self.count, self.extent = self.count + 1, max(self.extent, to + count)
        return 0

    cdef int64_t cut(self, const int64_t[::1] ends, int64_t at, int64_t length, int64_t to) except -1:
        cdef Py_ssize_t middle, documents = ends.shape[0], document = 0, high = documents if at else 0
        cdef int64_t begin, count, used = 0
        while document < high:
            middle = (document + high) // 2
            document, high = (middle + 1, high) if ends[middle] <= at else (document, middle)
        while document < documents and (used < length or ends[document] == at + length):
            begin = ends[document - 1] if document else 0
            count = min(ends[document] - at, length) - used
            self.add(document, ends[document] - begin, at + used - begin, count, to + used)
            document, used = document + 1, used + count
        return used

    cdef int64_t join(self, const int64_t[::1] ends, const int64_t[::1] chosen, int64_t to) except -1:
        cdef Py_ssize_t i
        cdef int64_t length, used = 0
        for i in range(chosen.shape[0]):
            length = ends[chosen[i]] - (ends[chosen[i] - 1] if chosen[i] else 0)
            self.add(chosen[i], length, 0, length, to + used)
            used += length
        return used

    cdef char *memory_of(self, cnp.ndarray target) except NULL:
        if target is None or not cnp.PyArray_ISCARRAY(target) or cnp.PyArray_SIZE(target) < self.extent:
            raise ValueError("a target must be a contiguous array with room for every slot")
        if not cnp.PyArray_ISNUMBER(target):
            raise ValueError("a target must hold numbers")
        return <char *>cnp.PyArray_DATA(target)

    cdef int number(self, cnp.ndarray target) except -1:
        """Each token's position in its piece."""
        cdef int64_t *positions = <int64_t *>self.memory_of(target)
        cdef Py_ssize_t i
        if cnp.PyArray_TYPE(target) != cnp.NPY_INT64:
            raise ValueError("positions are int64")
        for i in range(self.count):
            count_up(positions + self.pieces[i].to, self.pieces[i].count)
        return 0

    cdef int pad(self, target, value) except -1:
        cdef Py_ssize_t i
        for i in range(self.count):
            if self.pieces[i].document == PADDING:
                target.reshape(-1)[self.pieces[i].to : self.pieces[i].to + self.pieces[i].count] = value
        return 0

    def copy_column(self, Chunks column not None, Chunks mapping, cnp.ndarray target not None):
        """From a column of lists. `mapping`, unless it is None, has each document's row in it."""
        cdef Py_ssize_t i
        cdef int64_t row, start, stop
        cdef Piece *piece
        self.memory_of(target)
        for i in range(self.count):
            piece = self.pieces + i
            if piece.document == PADDING or not piece.count:
                continue
            row = piece.document if mapping is None else mapping.word(piece.document)
            values = column.span(row, &start, &stop)
            if stop - start != piece.length or not copy(target, piece.to, values, start + piece.start, piece.count):
                raise ValueError(f"Document {piece.document} of Pack's table is damaged, or has changed.")

    def copy_documents(self, dataset, tuple keys, list targets not None, tidy):
        """`keys` is None for bare sequences.

        For all but plain arrays, `tidy(number, document, length, start, count)` gives the piece of each field.
        """
        cdef Py_ssize_t i
        cdef Piece *piece
        for target in targets:
            self.memory_of(target)
        if len(targets) != (1 if keys is None else len(keys)):
            raise ValueError("each field needs a target")
        for i in range(self.count):
            piece = self.pieces + i
            if piece.document == PADDING:
                continue
            document = dataset[piece.document]
            if copy_plain(piece, document, keys, targets):
                continue
            fields = tidy(piece.document, document, piece.length, piece.start, piece.count)
            for target, values in zip(targets, fields, strict=True):
                if not copy(target, piece.to, <cnp.ndarray?>values, 0, piece.count):
                    raise ValueError("a tidy piece must be a contiguous array of its target's dtype")


cdef bint copy_plain(const Piece *piece, document, tuple keys, list targets) except -1:
    cdef Py_ssize_t i
    if keys is not None and not (type(document) is dict and len(document) == len(keys)):
        return False
    for i in range(len(targets)):
        values = document if keys is None else (<dict>document).get(keys[i])
        if not (is_flat(values) and cnp.PyArray_SIZE(values) == piece.length):
            return False
        if not copy(targets[i], piece.to, values, piece.start, piece.count):
            return False
    return True


@cython.final
cdef class Packer:
    """Makes rows of `length` tokens. `ends` has the running total of the documents' lengths.

    Without `order`, the rows cut their concatenation. With it, a row has those in `order[firsts[row]:firsts[row + 1]]`.
    `dtypes` has the fields, and last the positions. `paddings` has a number for each field.
    """

    cdef readonly int64_t length, size
    cdef readonly dict dtypes
    cdef const int64_t[::1] ends, order, firsts
    cdef list paddings
    cdef tuple arguments

    def __cinit__(self, int64_t length, ends, order, firsts, dict dtypes not None, list paddings not None):
        if length <= 0:
            raise ValueError("a row needs a length")
        self.length, self.ends, self.order, self.firsts = length, ends, order, firsts
        self.dtypes, self.paddings, self.arguments = dtypes, paddings, (length, ends, order, firsts, dtypes, paddings)
        self.size = (sum(ends[-1:].tolist()) + length - 1) // length if order is None else len(firsts) - 1

    def __reduce__(self):
        return Packer, self.arguments

    def row(self, documents, index):
        cdef dict row = {}
        for key, dtype in self.dtypes.items():
            row[key] = empty(self.length, dtype)
        self.write(documents, [index], [0], list(row.values()))
        return row

    cpdef write(self, documents, list rows, list slots, list targets):
        """Puts each row into its slot of the targets. `documents.copy(pieces, targets)` brings the tokens."""
        cdef Pieces pieces = Pieces.__new__(Pieces)
        cdef int64_t row, to, used
        cdef Py_ssize_t i
        for i in range(len(rows)):
            index = rows[i] if type(rows[i]) is int else operator.index(rows[i])
            if not -self.size <= index < self.size:
                raise IndexError(f"index {index} is out of range for a Pack of length {self.size}")
            row, to = <int64_t>index % self.size, slots[i] * self.length
            if self.order is None:
                used = pieces.cut(self.ends, row * self.length, self.length, to)
            else:
                used = pieces.join(self.ends, self.order[self.firsts[row] : self.firsts[row + 1]], to)
            if used < self.length:
                pieces.add(PADDING, 0, 0, self.length - used, to + used)
        documents.copy(pieces, targets[:-1])
        pieces.number(targets[-1])
        for i in range(len(self.paddings)):
            pieces.pad(targets[i], self.paddings[i])


cdef Py_ssize_t plain_length(document, tuple keys) except -2:
    """-1 unless it is made of arrays, lists or tuples, with those keys and one length."""
    cdef Py_ssize_t each, length = -1
    if keys is None:
        return len(document) if type(document) in (list, tuple) or is_flat(document) else -1
    if type(document) is not dict or len(document) != len(keys):
        return -1
    for key in keys:
        each = plain_length((<dict>document).get(key), None)
        if each < 0 or 0 <= length != each:
            return -1
        length = each
    return length


def measure(dataset, int64_t[::1] lengths, int64_t first, tuple keys, length_of):
    """Of the documents from `first` on. `length_of(number, document)` answers for all but plain ones."""
    cdef Py_ssize_t i
    for i in range(lengths.shape[0]):
        document = dataset[first + i]
        lengths[i] = plain_length(document, keys)
        if lengths[i] < 0:
            lengths[i] = length_of(first + i, document)
