"""What a `__getitem__` does to one sample, done to a batch: an array with a row for each sample.

Each function raises `Irregular` where the samples wouldn't all fare alike, or one of them would raise.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.string cimport memcpy

from loaderpool._native.leaves cimport (
    FIRST_TENSOR, LP_MAX_DIMS, NOT_A_LEAF, OTHER_DTYPE, empty_array, inspect, inspect_rows, leaf_over, lp_view_bytes,
    lp_view_is_contiguous, numpy_dtype,
)

import numpy as np

cdef extern from "convert.h" nogil:
    int lp_number_type(char kind, int64_t size)

cdef extern from "gather.h" nogil:
    void lp_gather(char *to, const lp_view *column, const int64_t *rows, int64_t count, int64_t batch_size)
    bint lp_gather_as(char *to, int to_type, int64_t to_row, const lp_view *column, int from_type, const int64_t *rows,
                      int64_t count)
    void lp_look_up(int64_t *indices, int64_t count, const char *table, int64_t stride)

cdef extern from * nogil:
    bint adding_overflows "__builtin_add_overflow" (int64_t a, int64_t b, int64_t *result)
    bint subtracting_overflows "__builtin_sub_overflow" (int64_t a, int64_t b, int64_t *result)
    bint multiplying_overflows "__builtin_mul_overflow" (int64_t a, int64_t b, int64_t *result)

cnp.import_array()

cdef enum:
    NOGIL_BYTES = 8192

cdef object int64 = np.dtype(np.int64), number = np.number


class Irregular(Exception):
    """This batch has to be made sample by sample. Its text says why."""


cdef bint wrap_around(int64_t *indices, Py_ssize_t count, int64_t size) noexcept:
    """Makes negative indices positive. False if any is out of range."""
    cdef Py_ssize_t i
    cdef bint inside = True
    for i in range(count):
        if indices[i] < 0:
            indices[i] += size
        inside &= 0 <= indices[i] < size
    return inside


cdef void look_up(int64_t *indices, Py_ssize_t count, const lp_view *entries) noexcept:
    lp_look_up(indices, count, entries.data, entries.strides[0])


cdef int64_t *words_of(rows, Py_ssize_t count) except NULL:
    cdef lp_view view
    if inspect(rows, &view) != cnp.NPY_INT64 or not lp_view_is_contiguous(&view) or lp_view_bytes(&view) != 8 * count:
        raise ValueError(f"expected an array of {count} words")
    return <int64_t *>view.data


cdef int inspect_column(column, lp_view *view) except -1:
    cdef int code = inspect_rows(column, view)
    if code == NOT_A_LEAF or code == OTHER_DTYPE or not 0 < view.ndim < LP_MAX_DIMS:
        raise ValueError("a column must be an array of plain numbers")
    return code


cdef int number_type(cnp.dtype dtype) noexcept:
    return lp_number_type(dtype.kind, dtype.itemsize)


cdef bint copy_rows(char *to, int to_code, const lp_view *column, int code, const int64_t *rows, Py_ssize_t count,
                    int64_t batch_size) except -1:
    """The rows must exist. False if their values can't be cast."""
    cdef int64_t items = 1
    cdef int axis, to_type, from_type
    cdef bint fits
    for axis in range(1, column.ndim):
        items *= column.shape[axis]
    if not items:
        return True
    if to_code == code or numpy_dtype(to_code) == numpy_dtype(code):
        if count * items * column.itemsize < NOGIL_BYTES:
            lp_gather(to, column, rows, count, batch_size)
        else:
            with nogil:
                lp_gather(to, column, rows, count, batch_size)
        return True
    cdef cnp.dtype dtype = numpy_dtype(to_code)
    to_type, from_type = number_type(dtype), number_type(numpy_dtype(code))
    if to_type < 0 or from_type < 0:
        return False
    items *= dtype.itemsize
    if count * items < NOGIL_BYTES:
        return lp_gather_as(to, to_type, items, column, from_type, rows, count)
    with nogil:
        fits = lp_gather_as(to, to_type, items, column, from_type, rows, count)
    return fits


def can_cast(cnp.dtype dtype not None):
    """Whether values may be cast from it and to it."""
    return number_type(dtype) >= 0


def array_over(leaf):
    """An array over the same memory, or None. Unlike `Tensor.numpy`, it changes nothing about the tensor."""
    cdef lp_view view
    cdef int code = inspect_rows(leaf, &view)
    if code == NOT_A_LEAF or code == OTHER_DTYPE or view.ndim >= LP_MAX_DIMS - 2 or not lp_view_bytes(&view):
        return None
    return leaf_over(0, numpy_dtype(code), &view, leaf.untyped_storage() if code >= FIRST_TENSOR else (leaf,))


def layout_of(leaf):
    """Its dtype, address, shape and strides, to tell whether `array_over` would still give the same."""
    cdef lp_view view
    cdef int64_t[66] words
    cdef int code = inspect_rows(leaf, &view)
    if code == NOT_A_LEAF:
        return None
    words[0], words[1] = code, <int64_t><size_t>view.data
    memcpy(&words[2], view.shape, 8 * view.ndim)
    memcpy(&words[2 + view.ndim], view.strides, 8 * view.ndim)
    return PyBytes_FromStringAndSize(<char *>words, 16 + 16 * view.ndim)


def within(rows, int64_t size, bint wraps):
    """The rows, counted from the start. With `wraps`, negative ones count from the end."""
    cdef Py_ssize_t i, count = len(rows)
    cdef int64_t *given = words_of(rows, count)
    for i in range(count):
        if not 0 <= given[i] < size:
            rows = rows.copy()
            if not (wraps and wrap_around(words_of(rows, count), count, size)):
                raise Irregular("an index or a slice leaves its array")
            break
    return rows


def take(column, rows, cnp.dtype dtype not None):
    """A new array of these rows, or with None of all."""
    cdef lp_view view, result
    cdef int code = inspect_column(column, &view)
    rows = np.arange(view.shape[0], dtype=int64) if rows is None else within(rows, view.shape[0], False)
    cdef Py_ssize_t count = len(rows)
    result = view
    result.shape[0], result.itemsize = count, dtype.itemsize
    array = empty_array(dtype.type_num, &result)
    if not copy_rows(result.data, dtype.type_num, &view, code, words_of(rows, count), count, 0):
        raise Irregular(f"a value doesn't fit {dtype}")
    return array


def calculate(str sign not None, left, right):
    """With Python's integers. Each side is an int or an array of int64, and one at least is an array."""
    result = np.empty((right if type(left) is int else left).shape, int64)
    cdef Py_ssize_t i, count = result.size
    cdef int64_t a = left if type(left) is int else 0, b = right if type(right) is int else 0
    cdef int64_t *lefts = NULL if type(left) is int else words_of(left, count)
    cdef int64_t *rights = NULL if type(right) is int else words_of(right, count)
    cdef int64_t *results = words_of(result, count)
    cdef Py_UCS4 operation = sign[0]
    cdef bint fails = False
    for i in range(count):
        a, b = lefts[i] if lefts else a, rights[i] if rights else b
        if operation == "+":
            fails |= adding_overflows(a, b, results + i)
        elif operation == "-":
            fails |= subtracting_overflows(a, b, results + i)
        elif operation == "*":
            fails |= multiplying_overflows(a, b, results + i)
        elif b > 0:
            results[i] = a // b if operation == "/" else a % b
        else:
            fails = True
    if fails:
        raise Irregular("an integer overflows, or a divisor isn't positive")
    return result


def all_equal(values, int64_t expected, str otherwise):
    cdef Py_ssize_t i, count = len(values)
    cdef int64_t *words = words_of(values, count)
    for i in range(count):
        if words[i] != expected:
            raise Irregular(otherwise)


cdef char *read_item(char *to, item, model) except? NULL:
    """Returns where the next goes, or NULL if it is unlike the model."""
    cdef int overflow = 0
    if type(item) is not type(model):
        return NULL
    if type(item) is int:
        (<int64_t *>to)[0] = PyLong_AsLongLongAndOverflow(item, &overflow)
        return NULL if overflow else to + 8
    if type(item) is float:
        (<double *>to)[0] = item
        return to + 8
    if type(item) is not list:
        cnp.PyArray_ScalarAsCtype(item, to)
        return to + cnp.PyArray_DescrFromScalar(item).itemsize
    if len(<list>item) != len(<list>model):
        return NULL
    first = (<list>model)[0]
    for part in <list>item:
        to = read_item(to, part, first)
        if to == NULL:
            break
    return to


def numbers_in(sequence, rows, model):
    """Items of a list or tuple. Each must be like `model`: a number, or equally long lists of one type of number."""
    shape, leaf = [len(rows)], model
    while type(leaf) is list:
        shape.append(len(leaf))
        leaf = leaf[0]
    if type(leaf) is not int and type(leaf) is not float and not isinstance(leaf, number):
        raise Irregular(f"a list holds a {type(leaf).__name__}")
    cdef cnp.ndarray result = np.empty(shape, int64 if type(leaf) is int else type(leaf))
    cdef char *to = <char *>cnp.PyArray_DATA(result)
    cdef Py_ssize_t i, count = len(rows)
    cdef int64_t *words = words_of(rows, count)
    for i in range(count):
        to = read_item(to, sequence[words[i]], model)
        if to == NULL:
            raise Irregular("the items of a list differ in type or length")
    return result
