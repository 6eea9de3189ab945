"""Default collation, one sample at a time.

The first sample gives a tree of nodes, with a column of memory for each array, tensor or number. Each
sample is copied into the columns as it comes, so it can be freed, or its buffer reused, at once.
A node that meets a value unlike the first *spills*: it turns its rows back into values, gathers the
rest, and leaves them to the general collate function, which promotes dtypes or raises.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from loaderpool._native.leaves cimport (
    FIRST_TENSOR, LP_MAX_DIMS, NOT_A_LEAF, OTHER_DTYPE, Deferred, LeafToSend, as_tensor_code, numpy_dtype, copy_of,
    copy_out, empty_array, empty_leaf, inspect, inspect_rows, is_tensor, leaf_over, lp_view, lp_view_bytes,
    lp_view_is_contiguous, lp_view_set_contiguous,
)
from loaderpool._native.memory cimport Region

from collections import UserDict

import numpy as np

cnp.import_array()

cdef enum:
    DEPTH_LIMIT = 64
    ALIGNMENT = 64
    # A stream's batch size is only an upper bound, so no more than this is set aside on its word.
    GUESS_LIMIT = 1 << 30

cdef enum Kind:
    SPILLED, MAPPING, SEQUENCE, ARRAY, NUMPY_SCALAR, INT, FLOAT, BOOL

MAX_DEPTH = DEPTH_LIMIT

cdef tuple numpy_scalars = (np.number, np.bool_)
cdef tuple mappings = (dict, UserDict)
cdef object missing = object()


cdef inline int inspect_sample(object value, lp_view *view) except -2:
    cdef int code = inspect_rows(value, view)
    if code == NOT_A_LEAF and isinstance(value, Deferred):
        view[0], code = (<Deferred>value).view, (<Deferred>value).code
    return code


cdef inline bint is_in_graph(object value) except -1:
    """Such a tensor is never copied, since its gradient has to reach the dataset's."""
    return is_tensor(value) and value.requires_grad


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Node:
    """One field of the samples."""

    cdef Kind kind
    cdef object value_type
    cdef tuple path
    cdef Py_ssize_t rows
    cdef list values  # once spilled
    cdef object model  # containers: the first sample's
    cdef list keys, children
    cdef lp_view row_view  # columns: the first row
    cdef int code, result_code
    cdef int64_t row_size
    cdef object owner
    cdef bint is_subclass  # of the tensor class, and stacked as that

    cdef int add(self, value, Stacker stacker) except -1:
        if self.kind != SPILLED and not (type(value) is self.value_type and self.take(value, stacker)):
            self.values = [self.row(i, stacker) for i in range(self.rows)]
            self.kind = SPILLED
        if self.kind == SPILLED:
            self.values.append(value if type(value) is str or is_in_graph(value) else stacker.rules.snapshot(value))
        self.rows += 1
        return 0

    cdef bint take(self, value, Stacker stacker) except -1:
        cdef Py_ssize_t i
        cdef list parts
        if self.kind == MAPPING:
            if type(value) is dict:
                parts = [(<dict>value).get(key, missing) for key in self.keys]
            else:
                parts = [value[key] if key in value else missing for key in self.keys]
            for part in parts:
                if part is missing:
                    return False
            if len(value) > len(parts):
                return False
            for i in range(len(parts)):
                (<Node>self.children[i]).add(parts[i], stacker)
            return True
        if self.kind == SEQUENCE:
            if len(value) != len(self.children):
                return False
            for i in range(len(self.children)):
                (<Node>self.children[i]).add(value[i], stacker)
            return True
        return self.take_leaf(value, self.row_view.data + self.rows * self.row_size, stacker)

    cdef bint take_leaf(self, value, char *to, Stacker stacker) except -1:
        cdef lp_view view
        cdef int axis, overflow
        cdef int64_t integer
        cdef double real
        if self.kind == ARRAY:
            if self.is_subclass:
                value = stacker.rules.as_plain(value)
            if inspect_sample(value, &view) != self.code or view.ndim != self.row_view.ndim:
                return False
            for axis in range(view.ndim):
                if view.shape[axis] != self.row_view.shape[axis]:
                    return False
            if stacker.spill_strided and not lp_view_is_contiguous(&view):
                return False
            if view.data == NULL and isinstance(value, Deferred):
                (<Deferred>value).write(to, stacker.size)
            else:
                copy_out(to, &view, False, stacker.size)
        elif self.kind == INT:
            integer = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return False
            memcpy(to, &integer, 8)
        elif self.kind == FLOAT:
            real = value
            memcpy(to, &real, 8)
        elif self.kind == BOOL:
            to[0] = value is True
        else:
            cnp.PyArray_ScalarAsCtype(value, to)
        return True

    cdef object row(self, Py_ssize_t i, Stacker stacker):
        cdef lp_view view
        if self.kind == SPILLED:
            return self.values[i]
        if self.kind == MAPPING or self.kind == SEQUENCE:
            return self.assemble([(<Node>child).row(i, stacker) for child in self.children], stacker)
        view = self.row_view
        view.data += i * self.row_size
        leaf = copy_of(self.code, numpy_dtype(self.code), &view)
        return leaf if self.kind == ARRAY else leaf[()] if self.kind == NUMPY_SCALAR else leaf.item()

    cdef object assemble(self, list parts, Stacker stacker):
        contents = dict(zip(self.keys, parts)) if self.kind == MAPPING else parts
        return contents if self.value_type is type(contents) else stacker.rules.rebuild(self.model, contents)

    cdef void describe_column(self, lp_view *view, Py_ssize_t rows) noexcept:
        view.data, view.itemsize, view.ndim = self.row_view.data, self.row_view.itemsize, self.row_view.ndim + 1
        view.shape[0] = rows
        memcpy(&view.shape[1], self.row_view.shape, 8 * self.row_view.ndim)
        lp_view_set_contiguous(view)

    cdef object result(self, Stacker stacker, bint in_sequence, bint only_sent):
        cdef lp_view view
        cdef LeafToSend leaf
        if self.kind == SPILLED:
            # torch hands on the fields of a sequence as tuples, and strings come out as they went in.
            return stacker.rules.general(tuple(self.values) if in_sequence else self.values, self.path)
        if self.kind == MAPPING or self.kind == SEQUENCE:
            # Any other container is the user's code, which must see real arrays.
            only_sent &= self.value_type is tuple or self.value_type is list or self.value_type is dict
            parts = [(<Node>child).result(stacker, self.kind == SEQUENCE, only_sent) for child in self.children]
            return parts if self.value_type is tuple else self.assemble(parts, stacker)
        self.describe_column(&view, self.rows)
        if only_sent:
            leaf = LeafToSend.__new__(LeafToSend)
            leaf.view, leaf.code, leaf.owner = view, self.result_code, self.owner
            return leaf
        if stacker.reserve is not None:
            return leaf_over(self.result_code, numpy_dtype(self.result_code), &view, self.owner)
        if self.rows == stacker.capacity:
            return self.owner
        return copy_of(self.result_code, numpy_dtype(self.result_code), &view)


@cython.final
cdef class Stacker:
    """Collates up to `capacity` samples.

    With `reserve`, the result is fit only to be encoded. It is built in `reserve(size)` unless that gives None.
    """

    cdef object rules, reserve
    cdef Py_ssize_t capacity
    cdef bint exact, to_tensors, spill_strided
    cdef tuple customised
    cdef Node root
    cdef int64_t size

    def __cinit__(self, rules, Py_ssize_t capacity, bint exact=True, reserve=None):
        self.rules, self.capacity, self.exact, self.reserve = rules, capacity, exact, reserve
        self.to_tensors, self.spill_strided, self.customised = rules.to_tensors, rules.spill_strided, rules.customised

    def add(self, sample):
        if self.root is None:
            self.root = self.prepare(sample)
        if self.root.rows >= self.capacity:
            raise IndexError("the batch is full")
        self.root.add(sample, self)

    def result(self):
        if self.root is None:
            raise IndexError("a batch needs at least one sample")
        return self.root.result(self, False, self.reserve is not None)

    cdef Node prepare(self, sample):
        cdef list columns = []
        cdef Node column, root = self.plan(sample, (), columns)
        cdef lp_view view
        # In Python's integers, which can't overflow.
        sizes = [(<object>column.row_size * self.capacity + ALIGNMENT - 1) & -ALIGNMENT for column in columns]
        total = sum(sizes)
        if total > GUESS_LIMIT and not self.exact:
            root.kind, root.values = SPILLED, []
            return root
        self.size = total
        cdef Region region = None if self.reserve is None else self.reserve(total)
        if region is not None and region.size < self.size:
            raise ValueError("the reserved memory is too small")
        cdef int64_t offset = 0
        for column, size in zip(columns, sizes):
            if region is not None:
                column.owner, column.row_view.data = region, region.data + offset
                offset += size
                continue
            column.describe_column(&view, self.capacity)
            if self.reserve is None:
                column.owner = empty_leaf(column.result_code, &view)
            else:
                column.owner = empty_array(column.result_code, &view)
            column.row_view.data = view.data
        return root

    cdef Node plan(self, value, tuple path, list columns):
        if len(path) > DEPTH_LIMIT:
            self.rules.too_deep(path)
        cdef Node node = Node.__new__(Node)
        node.value_type, node.path = type(value), path
        model = value.model if isinstance(value, Deferred) else value
        if self.customised and isinstance(model, self.customised):
            node.kind, node.values = SPILLED, []
        elif model is not value and self.rules.as_plain(model) is None:
            node.kind, node.values = SPILLED, []
        elif self.plan_column(node, value):
            columns.append(node)
        elif type(value) is tuple or type(value) is list or (isinstance(value, tuple) and hasattr(value, "_fields")):
            node.kind, node.model = SEQUENCE, value
            node.children = [self.plan(part, (*path, i), columns) for i, part in enumerate(value)]
        elif isinstance(value, mappings):
            node.kind, node.model, node.keys = MAPPING, value, list(value)
            node.children = [self.plan(value[key], (*path, key), columns) for key in node.keys]
        elif type(value) is not str and self.plan_column(node, self.rules.as_plain(value)):
            node.is_subclass = True
            columns.append(node)
        else:
            node.kind, node.values = SPILLED, []
        return node

    cdef bint plan_column(self, Node node, value) except -1:
        cdef lp_view *view = &node.row_view
        node.kind, node.code = ARRAY, inspect_sample(value, view)
        if node.code == NOT_A_LEAF:
            view.ndim, view.itemsize = 0, 8
            if type(value) is int:
                node.kind, node.code = INT, cnp.NPY_INT64
            elif type(value) is float:
                node.kind, node.code = FLOAT, cnp.NPY_FLOAT64
            elif type(value) is bool:
                node.kind, node.code, view.itemsize = BOOL, cnp.NPY_BOOL, 1
            elif isinstance(value, numpy_scalars):
                node.kind, node.code = NUMPY_SCALAR, inspect(np.asarray(value), view)
        if node.code == NOT_A_LEAF or node.code == OTHER_DTYPE or view.ndim == LP_MAX_DIMS:
            return False
        node.result_code = as_tensor_code(node.code) if self.to_tensors or node.code >= FIRST_TENSOR else node.code
        lp_view_set_contiguous(view)
        node.row_size = lp_view_bytes(view)
        return node.result_code != NOT_A_LEAF
