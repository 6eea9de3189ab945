"""Leaves: exact arrays and tensors that are nothing but their bytes, dtype and layout.

This module never imports torch. It recognises tensors once `use_torch` has described them.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from loaderpool._native.memory cimport Region

import numpy as np

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        PyTypeObject *kind, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, cnp.npy_intp *strides, void *data,
        int flags, void *parent,
    )
    void *PyDataType_METADATA(cnp.dtype dtype)

cdef extern from "tensor_abi.h":
    enum: LP_DEVICE_CPU, LP_DEVICE_PINNED, LP_TYPE_INT, LP_TYPE_UINT, LP_TYPE_COMPLEX, LP_TYPE_BOOL
    ctypedef struct lp_tensor:
        char *data
        int32_t device_type, ndim
        uint8_t type_code, type_bits
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset
    ctypedef struct lp_tensor_exchange:
        uint32_t major
        int (*borrow)(void *tensor, lp_tensor *out) noexcept

cnp.import_array()

cdef object memmap = np.memmap

cdef enum:
    # Below this, handing over the GIL costs more than the copy.
    NOGIL_BYTES = 8192
    NUMBER_TYPES = 24

cdef object ndarray = np.ndarray
cdef object tensor_type = None
cdef object is_shared = None
cdef object from_numpy, to_capsule, empty_tensor, cpu, is_neg
cdef lp_tensor_exchange *exchange = NULL
cdef list tensor_dtypes = []  # (torch's dtype, the NumPy dtype that carries its bytes, whether they differ)
cdef dict tensor_codes = {}
cdef int[8][17] code_of_export  # by DLPack's type code and bytes; 0 until first seen
cdef int[NUMBER_TYPES] tensor_code_of_number  # 0 where torch has no such dtype
cdef int64_t[256] tensor_itemsizes


cdef class Deferred:
    """Stands for a sample's leaf that the stacker has write itself into its row of the batch."""

    cdef void write(self, char *to, int64_t batch_size) noexcept:
        """In C order, whatever the strides of `view`."""

    def make(self):
        """The leaf itself."""
        raise NotImplementedError


def use_torch(tensor, dtypes, wrap, export, empty, device, exchange_capsule):
    global cpu, tensor_type, from_numpy, to_capsule, empty_tensor, exchange, is_neg
    from_numpy, to_capsule, empty_tensor, cpu, is_neg = wrap, export, empty, device, tensor.is_neg
    tensor_dtypes[:] = dtypes
    for i, (dtype, carried_as, differs) in enumerate(dtypes):
        tensor_codes[dtype] = FIRST_TENSOR + i
        tensor_itemsizes[i] = carried_as.itemsize
        for number in range(NUMBER_TYPES):
            if not differs and is_number(number) and numpy_dtype(number) == carried_as:
                tensor_code_of_number[number] = FIRST_TENSOR + i
    exchange = NULL
    if PyCapsule_IsValid(exchange_capsule, "dlpack_exchange_api"):
        exchange = <lp_tensor_exchange *>PyCapsule_GetPointer(exchange_capsule, "dlpack_exchange_api")
        if exchange.major != 1 or exchange.borrow == NULL:
            exchange = NULL
    tensor_type = tensor


cdef bint knows_tensors() noexcept:
    return tensor_type is not None


cdef bint is_tensor(object value) noexcept:
    return type(value) is tensor_type


def watch_shared(test):
    """Tensors that pass `test` are left to the pickler's reducer."""
    global is_shared
    is_shared = test


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class LeafToSend:
    """Stands for a leaf that is only going to be sent, and so needn't be built."""


cdef inline bint is_number(int code) noexcept:
    return 0 <= code <= cnp.NPY_CLONGDOUBLE or code == cnp.NPY_FLOAT16


cdef int as_tensor_code(int code) noexcept:
    if code >= FIRST_TENSOR:
        return code
    return tensor_code_of_number[code] if is_number(code) and tensor_code_of_number[code] else NOT_A_LEAF


cdef object numpy_dtype(int code):
    if code >= FIRST_TENSOR:
        if code - FIRST_TENSOR < len(tensor_dtypes):
            return (<tuple>tensor_dtypes[code - FIRST_TENSOR])[1]
    elif is_number(code):
        return cnp.PyArray_DescrFromType(code)
    raise ValueError(f"unknown dtype code {code}")


cdef int inspect(object value, lp_view *view) except -2:
    if type(value) is ndarray:
        return inspect_array(value, view)
    if type(value) is tensor_type:
        return inspect_tensor(value, view)
    if type(value) is LeafToSend:
        view[0] = (<LeafToSend>value).view
        return (<LeafToSend>value).code
    return NOT_A_LEAF


cdef int inspect_array(object value, lp_view *view) except -2:
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef cnp.dtype dtype = array.descr
    cdef int axis, code = cnp.PyArray_TYPE(array)
    if cnp.PyArray_NDIM(array) > LP_MAX_DIMS:
        return NOT_A_LEAF
    view.data = <char *>cnp.PyArray_DATA(array)
    view.ndim, view.itemsize = cnp.PyArray_NDIM(array), cnp.PyArray_ITEMSIZE(array)
    for axis in range(view.ndim):
        view.shape[axis], view.strides[axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
    if is_number(code) and cnp.PyArray_ISNOTSWAPPED(array) and PyDataType_METADATA(dtype) == NULL:
        return code
    # Dtypes numbered outside this range, such as StringDType, may keep their data elsewhere.
    if 0 <= code < 1024 and view.itemsize and not dtype.hasobject:
        return OTHER_DTYPE
    return NOT_A_LEAF


cdef inline int code_of(object tensor, const lp_tensor *raw) except -2:
    # Several of torch's one-byte dtypes are exported alike.
    if raw.type_code >= 8 or not 8 < raw.type_bits <= 128:
        return tensor_codes.get(tensor.dtype, NOT_A_LEAF)
    cdef int *known = &code_of_export[raw.type_code][raw.type_bits // 8]
    if not known[0]:
        known[0] = tensor_codes.get(tensor.dtype, NOT_A_LEAF)
    return known[0]


cdef bint is_more_than_its_bytes(object tensor, const lp_tensor *raw, const lp_view *view) except -1:
    """Each question costs as much as copying a small sample, so we ask only those that can be true."""
    if raw.type_code in (LP_TYPE_INT, LP_TYPE_UINT, LP_TYPE_BOOL):
        return False
    if tensor.requires_grad or (raw.type_code == LP_TYPE_COMPLEX and tensor.is_conj()):
        return True
    # A negative view is the imaginary part of a conjugate, so it has gaps unless it is a single number.
    return (lp_view_bytes(view) == view.itemsize or not lp_view_is_dense(view)) and is_neg(tensor)


cdef int inspect_tensor(object tensor, lp_view *view) except -2:
    # Calling .numpy() instead would make the user's storage unresizable.
    cdef lp_tensor raw
    cdef int axis
    # Either export fails for sparse, nested and other layouts that have no strides.
    if exchange != NULL:
        if exchange.borrow(<void *>tensor, &raw) != 0:
            PyErr_Clear()
            return NOT_A_LEAF
    else:
        try:
            capsule = to_capsule(tensor)
        except (RuntimeError, BufferError):
            return NOT_A_LEAF
        raw = (<lp_tensor *>PyCapsule_GetPointer(capsule, "dltensor"))[0]
    if raw.device_type not in (LP_DEVICE_CPU, LP_DEVICE_PINNED) or raw.ndim > LP_MAX_DIMS:
        return NOT_A_LEAF
    cdef int code = code_of(tensor, &raw)
    if code == NOT_A_LEAF:
        return NOT_A_LEAF
    view.ndim, view.itemsize = raw.ndim, tensor_itemsizes[code - FIRST_TENSOR]
    for axis in range(raw.ndim):
        view.shape[axis] = raw.shape[axis]
        if raw.strides != NULL:
            view.strides[axis] = raw.strides[axis] * view.itemsize
    if raw.strides == NULL:
        lp_view_set_contiguous(view)
    elif exchange == NULL and any([view.shape[axis] < 2 for axis in range(raw.ndim)]):
        # Older exports give 1 for the stride of such an axis, which makes torch take it for channels-last.
        for axis, stride in enumerate(tensor.stride()):
            view.strides[axis] = stride * view.itemsize
    view.data = NULL if raw.data == NULL else raw.data + raw.byte_offset
    cdef int64_t size = lp_view_bytes(view)
    if size < 0 or (size and view.data == NULL) or is_more_than_its_bytes(tensor, &raw, view):
        return NOT_A_LEAF
    return code


cdef int inspect_rows(object value, lp_view *view) except -2:
    """Also takes a memory map, whose rows stack into a plain array."""
    return inspect_array(value, view) if type(value) is memmap else inspect(value, view)


cdef bint needs_reducer(object leaf, int code, const lp_view *view) except -1:
    """Whether copying a tensor's elements would blow up its size, or part it from memory that it shares."""
    if code < FIRST_TENSOR or type(leaf) is LeafToSend:
        return False
    return lp_view_overlaps(view) or (is_shared is not None and is_shared(leaf))


cdef object new_array(object dtype, lp_view *view, char *data):
    cdef cnp.npy_intp[32] shape, strides
    cdef int axis, flags = 0 if data == NULL else cnp.NPY_ARRAY_WRITEABLE
    for axis in range(view.ndim):
        shape[axis], strides[axis] = view.shape[axis], view.strides[axis]
    Py_INCREF(dtype)  # the call steals it
    return PyArray_NewFromDescr(<PyTypeObject *>ndarray, dtype, view.ndim, shape, strides, data, flags, NULL)


cdef object finish(int code, object array):
    if code < FIRST_TENSOR:
        return array
    dtype, _, differs = <tuple>tensor_dtypes[code - FIRST_TENSOR]
    tensor = from_numpy(array)
    # share_memory_() moves the storage elsewhere, while an earlier .numpy() still points here.
    tensor.untyped_storage()._loaderpool_memory = array
    return tensor.view(dtype) if differs else tensor


cdef object leaf_over(int code, object dtype, lp_view *view, object owner):
    """A leaf whose memory is the view's, kept alive by `owner`."""
    array = new_array(dtype, view, view.data)
    cnp.set_array_base(array, owner)
    return finish(code, array)


cdef object copy_of(int code, object dtype, lp_view *view):
    """A leaf with memory of its own. The view must be dense or empty."""
    array = new_array(dtype, view, NULL)
    copy_out(<char *>cnp.PyArray_DATA(array), view, True, 0)
    return finish(code, array)


cdef object empty_array(int code, lp_view *view):
    """Like empty_leaf, but an array even for a tensor's code."""
    lp_view_set_contiguous(view)
    array = new_array(numpy_dtype(code), view, NULL)
    view.data = <char *>cnp.PyArray_DATA(array)
    return array


cdef object empty_leaf(int code, lp_view *view):
    """An ordinary array or tensor of the view's shape, in C order. Points the view at it."""
    if code < FIRST_TENSOR:
        return empty_array(code, view)
    shape = [view.shape[axis] for axis in range(view.ndim)]
    # torch parses a shape quicker from single numbers.
    leaf = empty_tensor(*(shape or [()]), dtype=(<tuple>tensor_dtypes[code - FIRST_TENSOR])[0], device=cpu)
    if inspect(leaf, view) != code:
        raise TypeError(f"an allocator returned a {type(leaf).__name__} that has no plain memory")
    return leaf


cdef inline void copy_either(char *to, const lp_view *view, bint keep_layout, int64_t batch_size) noexcept nogil:
    if keep_layout:
        lp_copy_bytes(to, view.data, lp_view_bytes(view), batch_size)
    else:
        lp_copy_compact(to, view, batch_size)


cdef void copy_out(char *to, const lp_view *view, bint keep_layout, int64_t batch_size) noexcept:
    if lp_view_bytes(view) < NOGIL_BYTES:
        copy_either(to, view, keep_layout, batch_size)
    else:
        with nogil:
            copy_either(to, view, keep_layout, batch_size)


def is_leaf(value):
    cdef lp_view view
    return inspect(value, &view) != NOT_A_LEAF


def overlaps(value):
    """For a leaf whose memory is smaller than its elements."""
    cdef lp_view view
    return inspect(value, &view) != NOT_A_LEAF and lp_view_overlaps(&view)


def leaf_bytes(leaf):
    cdef lp_view view
    if inspect(leaf, &view) == NOT_A_LEAF:
        raise TypeError("not a plain array or tensor")
    cdef bytes data = PyBytes_FromStringAndSize(NULL, lp_view_bytes(&view))
    copy_out(data, &view, False, 0)
    return data


def copy_to_region(leaf, allocate):
    """A copy that lives in `allocate(size)`. Dense layouts are kept."""
    cdef lp_view view
    cdef int code = inspect(leaf, &view)
    if code == NOT_A_LEAF:
        raise TypeError("not a plain array or tensor")
    cdef int64_t size = lp_view_bytes(&view)
    cdef Region region = allocate(size)
    # The allocator ran other code, which may have changed the leaf.
    if region is None or inspect(leaf, &view) != code or lp_view_bytes(&view) > region.size:
        raise ValueError("the allocated memory is too small")
    cdef bint dense = lp_view_is_dense(&view)
    copy_out(region.data, &view, dense, size)
    if not dense:
        lp_view_set_contiguous(&view)
    view.data = region.data
    return leaf_over(code, leaf.dtype if code == OTHER_DTYPE else numpy_dtype(code), &view, region)


def copy_into(target, source):
    cdef lp_view to, view
    cdef int axis, code = inspect(source, &view)
    cdef bint same_layout = True
    if code == NOT_A_LEAF or inspect(target, &to) != code or to.ndim != view.ndim or to.itemsize != view.itemsize:
        raise ValueError("source and target must be plain and of one dtype")
    for axis in range(view.ndim):
        if to.shape[axis] != view.shape[axis]:
            raise ValueError("source and target differ in shape")
        same_layout &= view.shape[axis] == 1 or to.strides[axis] == view.strides[axis]
    if lp_view_bytes(&view) == 0:
        return
    if not (lp_view_is_dense(&to) if same_layout else lp_view_is_contiguous(&to)):
        raise ValueError("the target must be contiguous, or dense like the source")
    copy_out(to.data, &view, same_layout, lp_view_bytes(&view))
