"""Telling quickly whether a container or an array is as it was. No reference count of an item is touched, since that
would copy the pages which forked workers share."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.mman cimport MS_ASYNC, msync
from posix.unistd cimport pread

from loaderpool._native.leaves cimport NOT_A_LEAF, inspect, inspect_array, lp_view

import mmap

cdef extern from "Python.h":
    PyObject **PySequence_Fast_ITEMS(object sequence)
    object PyObject_GenericGetDict(object owner, void *context)

cnp.import_array()

cdef enum:
    LANES = 8
    ENTRIES = 2048  # of the page map, in one read
    LEAST_PAGES = 8  # fewer are quicker to read than to ask about
    # Bits of an entry.
    EXCLUSIVE = 56
    OF_FILE = 61
    SWAPPED = 62

cdef uintptr_t page = mmap.PAGESIZE


cdef inline uint64_t stir(uint64_t state, uint64_t word) noexcept nogil:
    """One to one in each argument, so a change of a single word always shows."""
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 32)


cdef uint64_t digest_of(uintptr_t start, uintptr_t end) noexcept nogil:
    cdef uint64_t[LANES] lanes
    cdef uint64_t word, total = end - start
    cdef int lane
    for lane in range(LANES):
        lanes[lane] = lane
    while end - start >= 8 * LANES:
        for lane in range(LANES):
            memcpy(&word, <char *>start + 8 * lane, 8)
            lanes[lane] = stir(lanes[lane], word)
        start += 8 * LANES
    for lane in range(LANES):
        total = stir(total, lanes[lane])
    while start < end:
        word = 0
        memcpy(&word, <char *>start, min(8, end - start))
        total, start = stir(total, word), start + 8
    return total


cdef bint owns_data(value) noexcept:
    return cnp.PyArray_Check(value) and cnp.PyArray_CHKFLAGS(value, cnp.NPY_ARRAY_OWNDATA)


cdef bint is_mapped(uintptr_t start, uintptr_t end) noexcept nogil:
    """A view outlives a map that was closed, or a tensor's memory that was moved. On Linux this call only checks."""
    return msync(<void *>(start & -page), end - (start & -page), MS_ASYNC) == 0


cdef class Watch:
    cdef bint differs(self, int pagemap) except -1:
        return False


def differing(list watches not None, int pagemap):
    """The numbers of those that aren't as they were. `pagemap` is a descriptor of /proc/self/pagemap, or -1."""
    return [i for i in range(len(watches)) if (<Watch?>watches[i]).differs(pagemap)]


@cython.final
cdef class Entries(Watch):
    """Whether a dict has the very same keys and values, and is still its `owner`'s `__dict__`."""

    cdef object entries, owner
    cdef readonly list keys, values

    def __cinit__(self, entries, owner=None):
        self.keys, self.values = list(dict.keys(entries)), list(dict.values(entries))
        self.entries, self.owner = entries, owner

    cdef bint differs(self, int pagemap) except -1:
        cdef Py_ssize_t at = 0, i = 0, count = min(PyList_GET_SIZE(self.keys), PyList_GET_SIZE(self.values))
        cdef PyObject *key
        cdef PyObject *value
        if self.owner is not None and PyObject_GenericGetDict(self.owner, NULL) is not self.entries:
            return True
        if PyDict_Size(self.entries) != count:
            return True
        while PyDict_Next(self.entries, &at, &key, &value):
            if key != PyList_GET_ITEM(self.keys, i) or value != PyList_GET_ITEM(self.values, i):
                return True
            i += 1
        return False


@cython.final
cdef class Memory(Watch):
    """The bytes of an array or tensor, or a list's pointers. `bytes_under` gives a buffer for anything else.

    A page that is still shared with a forked child hasn't been written. One that isn't may have been written by either,
    and counts as changed unless a digest shows otherwise. A view of memory that is gone counts as empty.
    """

    cdef object value, bytes_under
    cdef readonly uintptr_t start, end
    cdef uint64_t layout, edges, digest
    cdef readonly bint has_digest
    cdef bint by_pages, was_written

    def __cinit__(self, value, bytes_under):
        self.value, self.bytes_under = value, bytes_under
        self.layout = self.locate(&self.start, &self.end)

    cdef uint64_t locate(self, uintptr_t *start, uintptr_t *end) except? 0:
        """Finds its memory anew, since it may have moved. Returns a digest of how it is read."""
        cdef lp_view view
        cdef Py_buffer buffer
        cdef int axis, code
        cdef int64_t reach
        cdef uint64_t layout
        if isinstance(self.value, list):
            start[0] = <uintptr_t>PySequence_Fast_ITEMS(self.value)
            end[0] = start[0] + PyList_GET_SIZE(self.value) * sizeof(PyObject *)
            return 0
        if cnp.PyArray_Check(self.value) and cnp.PyArray_NDIM(self.value) <= 32:
            code = inspect_array(self.value, &view)
        else:
            code = inspect(self.value, &view)
            if code == NOT_A_LEAF:
                memory = self.bytes_under(self.value)
                PyObject_GetBuffer(memory, &buffer, PyBUF_SIMPLE)
                start[0], end[0] = <uintptr_t>buffer.buf, <uintptr_t>buffer.buf + buffer.len
                PyBuffer_Release(&buffer)
                return 0
        start[0], end[0], layout = <uintptr_t>view.data, <uintptr_t>view.data + view.itemsize, code
        for axis in range(view.ndim):
            layout = stir(stir(layout, view.shape[axis]), view.strides[axis])
            if not view.shape[axis]:
                start[0] = end[0] = 0
                break
            reach = (view.shape[axis] - 1) * view.strides[axis]
            start[0] += min(reach, 0)
            end[0] += max(reach, 0)
        if not (owns_data(self.value) or is_mapped(start[0], end[0])):
            start[0] = end[0] = 0
        return layout

    cdef bint has_moved(self) except -1:
        cdef uintptr_t start, end
        return self.locate(&start, &end) != self.layout or start != self.start or end != self.end

    @property
    def is_large(self):
        return self.end - self.start >= LEAST_PAGES * page

    def take_digest(self):
        if not (self.has_digest or self.has_moved()):
            self.digest, self.has_digest = digest_of(self.start, self.end), True

    cdef uint64_t digest_of_edges(self) noexcept:
        """It shares its first and last page with other things."""
        return stir(digest_of(self.start, (self.start + page - 1) & -page), digest_of(self.end & -page, self.end))

    cdef bint has_own_page(self, int pagemap) noexcept:
        cdef uint64_t[ENTRIES] entries
        cdef uintptr_t at = (self.start + page - 1) // page, stop = self.end // page
        cdef int64_t count, i
        while at < stop:
            count = min(stop - at, <uintptr_t>ENTRIES)
            if pread(pagemap, entries, 8 * count, 8 * at) != 8 * count:
                return True
            for i in range(count):
                if ((entries[i] >> EXCLUSIVE | entries[i] >> SWAPPED) & ~(entries[i] >> OF_FILE)) & 1:
                    return True
            at += count
        return False

    def trust_pages(self, int pagemap):
        """Right after a fork. False if the pages tell nothing, as those that are pinned for a device."""
        self.by_pages = self.is_large and not self.has_moved() and not self.has_own_page(pagemap)
        if self.by_pages:
            self.edges = self.digest_of_edges()
        return self.by_pages

    def note_writes(self, int pagemap):
        """Before another fork, which would share the written pages again."""
        self.was_written = self.was_written or (self.by_pages and self.has_own_page(pagemap))

    cdef bint differs(self, int pagemap) except -1:
        if self.has_moved():
            return True
        if not self.by_pages:
            return self.has_digest and digest_of(self.start, self.end) != self.digest
        if self.digest_of_edges() != self.edges:
            return True
        if not (self.was_written or self.has_own_page(pagemap)):
            return False
        return not self.has_digest or digest_of(self.start, self.end) != self.digest
