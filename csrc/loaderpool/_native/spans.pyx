"""The layout of a message: the leaves' bytes, a table of spans, the structure, and a trailer.

The structure is an outline or a pickle, and names each leaf by its row in the table (a persistent id).
A row is made of 64-bit words: code, offset, item size, number of axes, shape, strides.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset

from loaderpool._native.leaves cimport (
    FIRST_TENSOR, LP_MAX_DIMS, NOT_A_LEAF, OTHER_DTYPE, numpy_dtype, copy_of, copy_out, inspect, leaf_over, lp_view,
    lp_view_bytes, lp_view_is_dense, lp_view_set_contiguous, needs_reducer,
)
from loaderpool._native.memory cimport Region

import numpy as np

cdef enum:
    ALIGNMENT = 64
    ROW_HEAD = 4
    # A leaf is copied out, so that keeping it keeps no slab, if it is no larger than this...
    SMALL_LEAF = 16384
    # ...or if another leaf is this many times its size.
    DWARFED_BY = 16


class SpanError(ValueError):
    pass


cdef void compact(char *to, lp_view *view, int64_t batch_size) noexcept:
    """Copies it without gaps, and gives it the copy's strides. Its axes keep their order in memory."""
    cdef lp_view ordered = view[0]
    cdef int[32] axes
    cdef int i, j
    for i in range(view.ndim):
        axes[i] = i
    for i in range(view.ndim):
        for j in range(i + 1, view.ndim):
            # The stride of a broadcast axis, or of one with a single element, says nothing of the order.
            if view.shape[i] > 1 and view.shape[j] > 1 and 0 < abs(view.strides[axes[i]]) < abs(view.strides[axes[j]]):
                axes[i], axes[j] = axes[j], axes[i]
        ordered.shape[i], ordered.strides[i] = view.shape[axes[i]], view.strides[axes[i]]
    copy_out(to, &ordered, False, batch_size)
    lp_view_set_contiguous(&ordered)
    for i in range(view.ndim):
        view.strides[axes[i]] = ordered.strides[i]


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class Span:
    """One leaf on its way into a message."""

    cdef object leaf
    cdef lp_view view
    cdef int code
    cdef int64_t size, offset
    cdef bint in_place


@cython.final
cdef class Writer:
    def __cinit__(self):
        self.spans, self.names, self.structure = [], {}, b""

    cpdef name(self, value):
        """A pickler's `persistent_id`."""
        cdef lp_view view
        cdef int code = inspect(value, &view)
        if code == NOT_A_LEAF or needs_reducer(value, code, &view):
            return None
        address = <uintptr_t><void *>value
        name = self.names.get(address)
        if name is not None:
            return name
        cdef Span span = Span.__new__(Span)
        span.leaf, span.view, span.code, span.size = value, view, code, lp_view_bytes(&view)
        name = self.names[address] = (self.table_size, value.dtype) if code == OTHER_DTYPE else self.table_size
        self.spans.append(span)
        self.table_size += 8 * (ROW_HEAD + 2 * view.ndim)
        self.trailer.largest = max(self.trailer.largest, span.size)
        self.trailer.has_tensors |= code >= FIRST_TENSOR
        return name

    cpdef int64_t lay_out(self, Region region=None, int64_t reserved=0) except -1:
        """Returns the message's size. Leaves in the region's first `reserved` bytes stay where they are."""
        cdef Span span
        cdef uintptr_t offset
        cdef int64_t end = reserved
        for span in self.spans:
            offset = <uintptr_t>span.view.data - (0 if region is None else <uintptr_t>region.data)
            span.in_place = (
                offset < <uintptr_t>reserved and <int64_t>offset + span.size <= reserved
                and lp_view_is_dense(&span.view)
            )
            if span.in_place:
                span.offset = offset
                continue
            span.offset = end if span.size <= SMALL_LEAF else (end + ALIGNMENT - 1) & -ALIGNMENT
            end = span.offset + span.size
        self.trailer.table, self.trailer.structure = end, end + self.table_size
        return self.size()

    cdef int64_t size(self) except -1:
        return self.trailer.structure + len(self.structure) + sizeof(Trailer)

    def write(self, Region region not None):
        if region.size < self.size():
            raise ValueError("the region is too small for the message")
        self.write_at(region.data)

    def to_bytes(self):
        cdef bytes message = PyBytes_FromStringAndSize(NULL, self.lay_out())
        memset(<char *>message, 0, self.trailer.table)
        self.write_at(message)
        return message

    cdef int write_at(self, char *base) except -1:
        cdef Span span
        cdef lp_view view
        cdef int64_t[ROW_HEAD] head
        cdef char *row = base + self.trailer.table
        for span in self.spans:
            # Pickling ran the user's code, which may have resized the leaf and so moved it.
            if (
                inspect(span.leaf, &view) != span.code or view.ndim != span.view.ndim
                or lp_view_bytes(&view) != span.size
            ):
                raise RuntimeError("an array or tensor was resized while its batch was being pickled")
            if not lp_view_is_dense(&view):
                compact(base + span.offset, &view, self.trailer.table)
            elif not span.in_place:
                copy_out(base + span.offset, &view, True, self.trailer.table)
            head[0], head[1], head[2], head[3] = span.code, span.offset, view.itemsize, view.ndim
            memcpy(row, head, sizeof(head))
            memcpy(row + sizeof(head), view.shape, 8 * view.ndim)
            memcpy(row + sizeof(head) + 8 * view.ndim, view.strides, 8 * view.ndim)
            row += sizeof(head) + 16 * view.ndim
        memcpy(row, <char *>self.structure, len(self.structure))
        memcpy(row + len(self.structure), &self.trailer, sizeof(Trailer))
        return 0


@cython.final
cdef class Reader:
    """With `lend`, large leaves are views of a region. All others are copies."""

    def __cinit__(self, message, int64_t size, bint lend):
        cdef int64_t available
        if type(message) is bytes:
            self.base, available = <bytes>message, len(message)
        else:
            self.base, available = (<Region?>message).data, (<Region>message).size
            self.lender = message if lend else None
        if not <int64_t>sizeof(Trailer) <= size <= available:
            raise SpanError("the message is cut short")
        size -= sizeof(Trailer)
        memcpy(&self.trailer, self.base + size, sizeof(Trailer))
        if not 0 <= self.trailer.table <= self.trailer.structure <= size:
            raise SpanError("the message's trailer is damaged")
        self.message, self.leaves = message, {}
        self.structure = PyBytes_FromStringAndSize(self.base + self.trailer.structure, size - self.trailer.structure)

    @property
    def has_leaves(self):
        return self.trailer.table < self.trailer.structure

    @property
    def has_tensors(self):
        return self.trailer.has_tensors != 0

    cpdef leaf(self, name):
        """An unpickler's `persistent_load`."""
        row, dtype = name if type(name) is tuple else (name, None)
        leaf = self.leaves.get(row)
        if leaf is None:
            leaf = self.leaves[row] = self.build(row, dtype)
        return leaf

    cdef object build(self, int64_t row, object dtype):
        cdef int64_t[ROW_HEAD] head
        cdef lp_view view
        cdef int64_t room = self.trailer.structure - self.trailer.table - sizeof(head)
        if not 0 <= row <= room:
            raise SpanError("a span lies outside the table")
        cdef char *words = self.base + self.trailer.table + row
        memcpy(head, words, sizeof(head))
        if not (0 <= head[3] <= LP_MAX_DIMS and 16 * head[3] <= room - row and 0 <= head[0] < 1024):
            raise SpanError("a span's row is damaged")
        cdef int code = head[0]
        view.itemsize, view.ndim = head[2], head[3]
        memcpy(view.shape, words + sizeof(head), 8 * view.ndim)
        memcpy(view.strides, words + sizeof(head) + 8 * view.ndim, 8 * view.ndim)
        if code != OTHER_DTYPE:
            dtype = numpy_dtype(code)
        elif not isinstance(dtype, np.dtype) or dtype.hasobject or dtype.shape:
            raise SpanError("a span has no usable dtype")
        cdef int64_t size = lp_view_bytes(&view)
        if not (
            0 < view.itemsize == dtype.itemsize
            and 0 <= size <= self.trailer.table
            and 0 <= head[1] <= self.trailer.table - size
            and (size == 0 or lp_view_is_dense(&view))
        ):
            raise SpanError("a span lies outside its message")
        view.data = self.base + head[1]
        if self.lender is None or size <= SMALL_LEAF or size <= self.trailer.largest // DWARFED_BY:
            return copy_of(code, dtype, &view)
        self.lender.share()
        return leaf_over(code, dtype, &view, self.lender)
