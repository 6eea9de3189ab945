"""Copying those leaves of a batch that something else still refers to, and so might change."""

cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS

from loaderpool._native.leaves cimport (
    FIRST_TENSOR, NOT_A_LEAF, copy_out, empty_leaf, inspect, lp_view, lp_view_bytes, lp_view_set_contiguous,
)

import numpy as np
from collections import UserDict

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT" (PyObject *value)

cnp.import_array()

cdef enum:
    MAX_DEPTH = 64
    SMALL_LEAF = 32768  # up to here, the calls around a copy cost more than the copy

cdef object ndarray = np.ndarray
cdef tuple containers = (dict, list, tuple, UserDict, bytearray)


cdef bint owns_its_memory(PyObject *array) noexcept:
    cdef PyObject *base = cnp.PyArray_BASE(<cnp.ndarray>array)
    if base == NULL:
        return cnp.PyArray_CHKFLAGS(<cnp.ndarray>array, cnp.NPY_ARRAY_OWNDATA)
    return references(base) == 1 and type(<object>base) is ndarray and owns_its_memory(base)


cdef class Walk:
    """One call's state."""

    cdef object framework, copy_other
    cdef dict copies
    cdef list pairs

    cdef noted(self, copy, original):
        if self.pairs is not None and copy is not original:
            self.pairs.append([copy, original])
        return copy

    cdef visit(self, PyObject *borrowed, bint alone, int depth):
        """`alone` says that nothing outside the batch refers to the containers around it."""
        cdef lp_view view
        cdef Py_ssize_t i = 0
        cdef PyObject *key
        cdef PyObject *part
        alone = alone and references(borrowed) == 1
        kind = type(<object>borrowed)
        if kind is int or kind is str or kind is float or depth > MAX_DEPTH:
            return <object>borrowed
        if not alone and <size_t>borrowed in self.copies:
            return self.copies[<size_t>borrowed][1]
        if kind is ndarray and alone and owns_its_memory(borrowed):
            return <object>borrowed
        value = result = <object>borrowed
        cdef int code = NOT_A_LEAF if kind is ndarray else inspect(value, &view)
        if not alone and code == NOT_A_LEAF:
            self.copies[<size_t>borrowed] = value, value  # a container inside itself stays as it is
        if kind is list or kind is tuple:
            result = []
            while i < len(value):
                result.append(self.visit(PySequence_Fast_ITEMS(value)[i], alone, depth + 1))
                i += 1
            result = result if kind is list else tuple(result)
        elif kind is dict:
            result = {}
            while PyDict_Next(value, &i, &key, &part):
                name = <object>key
                result[name] = self.visit(part, alone, depth + 1)
        elif kind is ndarray:
            result = self.noted(self.copy_other(value) if 0 in value.strides else value.copy(order="K"), value)
        elif code >= FIRST_TENSOR:
            if not (alone and self.framework().is_private(value)):
                result = self.noted(self.copy_tensor(value, code, &view), value)
        elif isinstance(value, containers):
            result = self.visit_other(value, alone, depth)
        if not alone:
            self.copies[<size_t>borrowed] = value, result
        return result

    cdef copy_tensor(self, tensor, int code, lp_view *view):
        cdef lp_view usual = view[0]
        cdef int axis
        storage = tensor.untyped_storage()  # held, since another thread may give the tensor other memory meanwhile
        cdef bint is_simple = 0 < lp_view_bytes(view) <= SMALL_LEAF and not (tensor.__dict__ or storage.is_shared())
        lp_view_set_contiguous(&usual)
        for axis in range(view.ndim):
            is_simple &= view.strides[axis] == usual.strides[axis]
        if not is_simple:
            return self.framework().private_copy(tensor)
        copy = empty_leaf(code, &usual)
        copy_out(usual.data, view, True, 0)
        return copy

    cdef visit_other(self, value, bint alone, int depth):
        cdef Py_ssize_t i = 0
        cdef PyObject *key
        cdef PyObject *part
        if alone and isinstance(value, UserDict) and type(value.__dict__.get("data")) is dict:  # a BatchEncoding
            fields = value.__dict__
            while PyDict_Next(fields, &i, &key, &part):
                if <object>key == "data":
                    fields["data"] = self.visit(part, True, depth + 1)
                    return value
        if alone and isinstance(value, tuple) and hasattr(value, "_fields"):
            parts = [self.visit(PySequence_Fast_ITEMS(value)[i], True, depth + 1) for i in range(tuple.__len__(value))]
            return value if all([a is b for a, b in zip(parts, value)]) else type(value)(*parts)
        return self.noted(self.copy_other(value), value)


def unshare(framework, copy_other, list pairs, list box not None):
    """The first value in `box`. `copy_other` gets other classes of container, and `pairs` each copy and original."""
    cdef Walk walk = Walk.__new__(Walk)
    walk.framework, walk.copy_other, walk.copies, walk.pairs = framework, copy_other, {}, pairs
    return walk.visit(PySequence_Fast_ITEMS(box)[0], True, 0) if box else None
