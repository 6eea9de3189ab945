"""Datasets whose samples are rows of arrays or tensors. A whole batch is gathered at once, without the GIL.

Everything is looked up afresh for each batch, since the user's code may change it in between.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from loaderpool._native.indices cimport NUMPY_INT, PLAIN_INT, TENSOR_INT, Indices, as_indices, new_indices, read_index
from loaderpool._native.leaves cimport (
    FIRST_TENSOR, LP_MAX_DIMS, NOT_A_LEAF, OTHER_DTYPE, LeafToSend, as_tensor_code, numpy_dtype, empty_array,
    empty_leaf, inspect, inspect_rows, leaf_over, lp_view, lp_view_bytes, lp_view_is_contiguous,
    lp_view_set_contiguous,
)
from loaderpool._native.memory cimport Region
from loaderpool._native.rows cimport copy_rows, look_up, words_of, wrap_around

import numpy as np

from loaderpool._native.rows import Irregular, within

cdef extern from *:
    void prefetch "__builtin_prefetch" (const void *address) nogil

cdef enum:
    ALIGNMENT = 64

cdef object int64 = np.dtype(np.int64)


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Column:
    """One array or tensor, for the length of a gather."""

    cdef object leaf, owner
    cdef lp_view view
    cdef int code, result_code
    cdef int64_t result_itemsize
    cdef int64_t *rows  # those that are still to be copied, if it has rows of its own


cdef Column open_column(leaf):
    cdef Column column = Column.__new__(Column)
    column.leaf, column.code = leaf, inspect_rows(leaf, &column.view)
    if column.code == NOT_A_LEAF or column.code == OTHER_DTYPE or not 0 < column.view.ndim < LP_MAX_DIMS:
        return None
    column.result_code, column.result_itemsize = column.code, column.view.itemsize
    return column


cdef class Table:
    cdef bint locate(self, int64_t *indices, PyObject **owners, Py_ssize_t count) except -1:
        """Turns each index into a row, and names its Source. False if that takes the dataset's own code."""
        return False


cdef class Source(Table):
    cdef object read

    def __cinit__(self, read, *_):
        self.read = read

    cdef bint locate(self, int64_t *indices, PyObject **owners, Py_ssize_t count) except -1:
        cdef Py_ssize_t i
        for i in range(count):
            owners[i] = <PyObject *>self
        return True

    cdef list open(self, const int64_t *rows, PyObject **owners, Py_ssize_t count, bint contiguous_only):
        """A Column for each leaf of the batch, or None."""
        return None


@cython.final
cdef class Columns(Source):
    """`read()` gives arrays or tensors of one length."""

    cdef list open(self, const int64_t *rows, PyObject **owners, Py_ssize_t count, bint contiguous_only):
        cdef Column column
        cdef lp_view row
        cdef list columns = []
        for leaf in self.read():
            column = open_column(leaf)
            if column is None or (columns and column.view.shape[0] != (<Column>columns[0]).view.shape[0]):
                return None
            if column.code >= FIRST_TENSOR:  # another thread may give the tensor other memory while we copy
                column.owner = leaf.untyped_storage()
            row = column.view
            row.shape[0] = 1
            if contiguous_only and row.ndim > 3 and not lp_view_is_contiguous(&row):
                return None
            columns.append(column)
        return columns or None


@cython.final
cdef class Evaluated(Source):
    """`read(indices)` gives, for each leaf, an array, its rows or None for all, and a leaf of the dtype to cast to."""

    cdef list open(self, const int64_t *rows, PyObject **owners, Py_ssize_t count, bint contiguous_only):
        cdef Column column
        cdef lp_view view
        cdef Py_ssize_t i, own = 0
        cdef list columns = []
        for i in range(count):
            own += owners[i] == <PyObject *>self
        indices = np.empty(own, int64)
        cdef int64_t *words = words_of(indices, own)
        for i in range(count):
            if owners[i] == <PyObject *>self:
                words[0], words = rows[i], words + 1
        for array, chosen, model in self.read(indices):
            column = open_column(array)
            if column is None:
                return None
            column.result_code = inspect(model, &view)
            if column.result_code == NOT_A_LEAF or column.result_code == OTHER_DTYPE:
                return None
            column.result_itemsize = view.itemsize
            chosen = np.arange(own, dtype=int64) if chosen is None else chosen
            column.owner = within(chosen, column.view.shape[0], False)
            column.rows = words_of(column.owner, own)
            columns.append(column)
        return columns or None


@cython.final
cdef class Written(Source):
    """`read()` gives an array like each leaf. `write(rows, slots, leaves)` fills those slots of the batch's own."""

    cdef object write

    def __cinit__(self, read, write):
        self.write = write

    cdef list open(self, const int64_t *rows, PyObject **owners, Py_ssize_t count, bint contiguous_only):
        columns = [open_column(leaf) for leaf in self.read()]
        return columns if columns and None not in columns else None

    cdef int fill(self, list targets, list leaves, const int64_t *rows, PyObject **owners, Py_ssize_t count) except -1:
        cdef Column target
        cdef Py_ssize_t i
        cdef list own = [], slots = [], arrays = []
        for i in range(count):
            if owners[i] == <PyObject *>self:
                own.append(rows[i])
                slots.append(i)
        for target in targets:
            arrays.append(leaf_over(0, numpy_dtype(target.code), &target.view, leaves))
        self.write(own, slots, arrays)
        return 0


@cython.final
cdef class Selection(Table):
    """The rows of `inner` that `read()` lists. They must be of one `kind`, as for Indices."""

    cdef object read
    cdef Table inner
    cdef int kind

    def __cinit__(self, read, Table inner not None, int kind):
        self.read, self.inner, self.kind = read, inner, kind

    cdef bint locate(self, int64_t *indices, PyObject **owners, Py_ssize_t count) except -1:
        cdef Py_ssize_t i
        cdef lp_view view
        cdef int code, overflow = 0
        cdef PyObject **items
        cdef int64_t start, step
        chosen = self.read()
        if type(chosen) is list or type(chosen) is tuple:
            if not wrap_around(indices, count, len(chosen)):
                return False
            # Two passes, so that the cache misses of each overlap.
            items = PySequence_Fast_ITEMS(chosen)
            for i in range(count):
                owners[i] = items[indices[i]]
                prefetch(owners[i])
            for i in range(count):
                if self.kind == PLAIN_INT and type(<object>owners[i]) is int:  # spares a call to another module
                    indices[i] = PyLong_AsLongLongAndOverflow(<object>owners[i], &overflow)
                    if overflow:
                        return False
                elif read_index(<object>owners[i], indices + i) != self.kind:
                    return False
        elif type(chosen) is range:
            if self.kind != PLAIN_INT or max(abs(chosen.start), abs(chosen.stop), abs(chosen.step)) >= 2**62:
                return False
            if not wrap_around(indices, count, len(chosen)):
                return False
            start, step = chosen.start, chosen.step
            for i in range(count):
                indices[i] = start + indices[i] * step
        else:
            code = inspect(chosen, &view)
            if code == NOT_A_LEAF or code == OTHER_DTYPE or view.ndim != 1 or numpy_dtype(code) != int64:
                return False
            if self.kind != (TENSOR_INT if code >= FIRST_TENSOR else NUMPY_INT):
                return False
            if not wrap_around(indices, count, view.shape[0]):
                return False
            look_up(indices, count, &view)
        return self.inner.locate(indices, owners, count)


@cython.final
cdef class Concatenation(Table):
    cdef object is_unchanged
    cdef list parts
    cdef Indices ends

    def __cinit__(self, is_unchanged, list parts not None, list ends not None):
        self.is_unchanged, self.parts, self.ends = is_unchanged, [<Table?>part for part in parts], as_indices(ends)
        if self.ends is None or not len(parts) == len(ends) > 0 or sorted(ends) != ends or None in parts:
            raise ValueError("each part needs its end")

    cdef bint locate(self, int64_t *indices, PyObject **owners, Py_ssize_t count) except -1:
        cdef Py_ssize_t i, low, high, middle
        cdef int64_t *ends = self.ends.items
        if not (self.is_unchanged() and wrap_around(indices, count, ends[self.ends.count - 1])):
            return False
        for i in range(count):
            low, high = 0, self.ends.count - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if ends[middle] <= indices[i] else (low, middle)
            indices[i] -= ends[low - 1] if low else 0
            if not (<Table>self.parts[low]).locate(indices + i, owners + i, 1):
                return False
        return True


@cython.final
cdef class Routed(Table):
    """`route(indices)` turns an array of them into rows, and gives the part of each, or None."""

    cdef object route
    cdef list parts

    def __cinit__(self, route, list parts not None):
        self.route, self.parts = route, parts

    cdef bint locate(self, int64_t *indices, PyObject **owners, Py_ssize_t count) except -1:
        cdef Py_ssize_t i
        cdef Table part
        rows = np.empty(count, int64)
        memcpy(words_of(rows, count), indices, 8 * count)
        chosen = self.route(rows)
        if chosen is None:
            return False
        memcpy(indices, words_of(rows, count), 8 * count)
        cdef int64_t *numbers = words_of(chosen, count)
        for i in range(count):
            part = self.parts[numbers[i]]
            if part is None or not part.locate(indices + i, owners + i, 1):
                return False
        return True


cdef bint alike(list columns, list others) except -1:
    cdef Column a, b
    if others is None or len(columns) != len(others):
        return False
    for a, b in zip(columns, others):
        if a.result_code != b.result_code or a.view.ndim != b.view.ndim:
            return False
        for axis in range(1, a.view.ndim):
            if a.view.shape[axis] != b.view.shape[axis]:
                return False
    return True


cdef list allocate(list columns, Py_ssize_t count, bint to_tensors, reserve, list targets):
    """The batch's leaves. Adds to `targets` a Column for the memory of each."""
    cdef Column column, target
    cdef LeafToSend to_send
    cdef int64_t total = 0
    cdef list leaves = []
    for column in columns:
        target = Column.__new__(Column)
        target.view = column.view
        target.view.shape[0], target.view.itemsize = count, column.result_itemsize
        target.code = as_tensor_code(column.result_code) if to_tensors else column.result_code
        if target.code == NOT_A_LEAF or not 0 <= lp_view_bytes(&target.view) < <int64_t>1 << 48:
            return None
        lp_view_set_contiguous(&target.view)
        total += (lp_view_bytes(&target.view) + ALIGNMENT - 1) & -ALIGNMENT
        targets.append(target)
    cdef Region region = None if reserve is None else reserve(total)
    if region is not None and region.size < total:
        raise ValueError("the reserved memory is too small")
    total = 0
    for target in targets:
        if reserve is None:
            leaves.append(empty_leaf(target.code, &target.view))
            continue
        to_send = LeafToSend.__new__(LeafToSend)
        if region is None:
            to_send.owner = empty_array(target.code, &target.view)
        else:
            to_send.owner, target.view.data = region, region.data + total
            total += (lp_view_bytes(&target.view) + ALIGNMENT - 1) & -ALIGNMENT
        to_send.view, to_send.code = target.view, target.code
        leaves.append(to_send)
    return leaves


cdef int copy_run(Column target, Column column, int64_t *rows, Py_ssize_t start, Py_ssize_t count) except -1:
    cdef char *to = target.view.data + start * target.view.strides[0]
    if column.rows == NULL:
        rows += start
    else:
        rows, column.rows = column.rows, column.rows + count
    if not copy_rows(to, column.result_code, &column.view, column.code, rows, count, lp_view_bytes(&target.view)):
        raise Irregular(f"a value doesn't fit {numpy_dtype(column.result_code)}")
    return 0


def gather(Table table not None, indices, bint to_tensors, bint contiguous_only, reserve):
    """A leaf for each column, or None or `Irregular` if anything is unusual. `reserve` is as for the Stacker."""
    cdef Indices given = as_indices(indices)
    if given is None or not given.count:
        return None
    cdef Py_ssize_t i, start = 0, stop, count = given.count
    cdef Indices rows = new_indices(count)
    cdef list first = None, columns, leaves = None, targets = []
    cdef dict opened = {}
    cdef Column column
    cdef PyObject **owners = <PyObject **>malloc(count * sizeof(PyObject *))
    if owners == NULL:
        raise MemoryError
    try:
        memcpy(rows.items, given.items, 8 * count)
        if not table.locate(rows.items, owners, count):
            return None
        while start < count:
            stop = start + 1
            while stop < count and owners[stop] == owners[start]:
                stop += 1
            columns = opened.get(<object>owners[start])
            if columns is None:
                columns = (<Source>owners[start]).open(rows.items, owners, count, contiguous_only)
                opened[<object>owners[start]] = columns
                if columns is not None and first is None:
                    first, leaves = columns, allocate(columns, count, to_tensors, reserve, targets)
                if leaves is None or not alike(first, columns):
                    return None
                if type(<object>owners[start]) is Written:
                    (<Written>owners[start]).fill(targets, leaves, rows.items, owners, count)
            if type(<object>owners[start]) is Written:
                start = stop
                continue
            column = columns[0]
            if column.rows == NULL and not wrap_around(rows.items + start, stop - start, column.view.shape[0]):
                return None
            for i in range(len(columns)):
                copy_run(targets[i], columns[i], rows.items, start, stop - start)
            start = stop
        return leaves
    finally:
        free(owners)
