"""An image whose crops, flips, padding and resizing are only noted, and then done at once on the pixels that matter."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy, memmove

from loaderpool._native.leaves cimport (
    NOT_A_LEAF, OTHER_DTYPE, Deferred, numpy_dtype, inspect, inspect_rows, lp_view, lp_view_is_contiguous,
    lp_view_set_contiguous,
)

import numpy as np

cdef extern from "pixels.h" nogil:
    enum: LP_FILL
    ctypedef struct lp_pixels:
        uint8_t *data
        int64_t row, pixel, channel
        int left, top, width, height
        bint is_packed
    ctypedef struct lp_selection:
        const int *columns
        const int *rows
        uint8_t[3] fill
    void lp_write_pixels(const lp_view *to, const lp_pixels *source, const lp_selection *selection, const char *table,
                         int64_t batch_size, bint vectors)
    void lp_pack_pixels(uint8_t *to, int width, int height, const lp_pixels *source, const lp_selection *selection)
    bint lp_has_vectors()

cdef extern from "colour.h" nogil:
    void lp_enhance(uint8_t *pixels, int64_t count, int kind, float factor, bint vectors)

cdef extern from "arrow_abi.h":
    ctypedef struct lp_arrow_array:
        int64_t length, offset, n_buffers, n_children
        void **buffers
        lp_arrow_array **children

cdef extern from "resample.h" nogil:
    enum: LP_BILINEAR, LP_BICUBIC, LP_UNSURE
    ctypedef struct lp_weights:
        int count, begin, end
    int lp_weigh(lp_weights *weights, int filter, bint like_torch, int inputs, int outputs, int offset, int count)
    void lp_free_weights(lp_weights *weights)
    int lp_resample(uint8_t *to, const uint8_t *source, int64_t row, const lp_weights *across, const lp_weights *down,
                    bint down_first, bint vectors)

cdef extern from "jpeg.h" nogil:
    ctypedef struct lp_jpeg
    lp_jpeg *lp_find_jpeg(const char *path)
    void *lp_decode_jpeg(const lp_jpeg *library, const uint8_t *file, size_t size, int width, int height,
                         lp_pixels *pixels)
    bint lp_is_sound_jpeg(const lp_jpeg *library, const uint8_t *file, size_t size, int width, int height)

cdef enum:
    LONGEST = 1 << 24

LONGEST_SIDE = LONGEST  # beyond it, Pillow rounds a size

cdef object uint8 = np.dtype(np.uint8)
cdef bint vectors = lp_has_vectors()


class Unsure(Exception):
    """Only torch can tell how it rounds one of this resizing's weights."""


def use_vectors(bint wanted):
    """Chooses between AVX2 and plain C, which give the same bits. Returns whether AVX2 is now in use."""
    global vectors
    vectors = wanted and lp_has_vectors()
    return vectors


cdef void *allocate(size_t size) except NULL:
    cdef void *memory = malloc(size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef int check_span(int64_t start, int64_t length, int64_t limit) except -1:
    if start < 0 or length < 1 or start + length > limit:
        raise ValueError(f"{length} pixels from {start} on don't lie within {limit}")
    return 0


@cython.final
@cython.no_gc
cdef class Pixels:
    """A view of bytes as rows by columns, or rows by columns by colours. It lies at `left` and `top` in its image."""

    cdef lp_pixels fields
    cdef void *memory
    cdef object owner

    def __init__(self, array, int left=0, int top=0):
        cdef lp_view view
        cdef int code = inspect_rows(array, &view)
        if code == NOT_A_LEAF or code == OTHER_DTYPE or numpy_dtype(code) != uint8 or self.fields.data != NULL:
            raise ValueError("pixels must be an array of bytes")
        if view.ndim != 2 and (view.ndim != 3 or view.shape[2] not in (3, 4)):
            raise ValueError("pixels must be grey, or have 3 or 4 bytes each")
        check_span(left, view.shape[1], LONGEST)
        check_span(top, view.shape[0], LONGEST)
        self.owner, self.fields.data = array, <uint8_t *>view.data
        self.fields.row, self.fields.pixel = view.strides[0], view.strides[1]
        self.fields.channel = view.strides[2] if view.ndim == 3 else 0
        self.fields.left, self.fields.top = left, top
        self.fields.width, self.fields.height = view.shape[1], view.shape[0]
        self.fields.is_packed = view.ndim == 3 and view.shape[2] == view.strides[1] == 4 and view.strides[2] == 1

    def __dealloc__(self):
        free(self.memory)


def exported_pixels(capsule, int width, int height, bint is_grey):
    """The memory of a grey or RGB image of Pillow's, from its Arrow export."""
    cdef lp_arrow_array *array = <lp_arrow_array *>PyCapsule_GetPointer(capsule, "arrow_array")
    cdef int64_t size = 1 if is_grey else 4
    check_span(0, width, LONGEST)
    check_span(0, height, LONGEST)
    if array.n_children != (not is_grey) or array.offset or array.length != <int64_t>width * height:
        raise ValueError("expected a value, or a list of them, for each pixel")
    cdef lp_arrow_array *values = array if is_grey else array.children[0]
    if values.n_buffers != 2 or values.offset or values.length != size * array.length or values.buffers[1] == NULL:
        raise ValueError("expected one or four bytes for each pixel")
    cdef Pixels pixels = Pixels.__new__(Pixels)
    cdef uint8_t *data = <uint8_t *>values.buffers[1]
    pixels.fields = lp_pixels(data, size * width, size, not is_grey, 0, 0, width, height, not is_grey)
    pixels.owner = capsule
    return pixels


cdef Pixels new_pixels(int left, int top, int width, int height):
    cdef Pixels pixels = Pixels.__new__(Pixels)
    pixels.memory = allocate(<size_t>4 * width * height)
    pixels.fields = lp_pixels(<uint8_t *>pixels.memory, <int64_t>4 * width, 4, 1, left, top, width, height, True)
    return pixels


@cython.final
cdef class JpegLibrary:
    """The libjpeg-turbo that the loaded extension at `path` is linked to. False if there is none that we can use."""

    cdef lp_jpeg *library

    def __cinit__(self, bytes path not None):
        self.library = lp_find_jpeg(path)

    def __dealloc__(self):
        free(self.library)

    def __bool__(self):
        return self.library != NULL

    def is_sound(self, bytes file not None, size):
        """Whether it has one scan, and decoding it can't fail."""
        return self.library != NULL and lp_is_sound_jpeg(self.library, file, len(file), size[0], size[1])

    def decode(self, bytes file not None, size, int left, int top, int width, int height):
        """At least that part of the image, or None if anything about the file is unusual."""
        cdef const uint8_t *data = file
        cdef size_t length = len(file)
        cdef int whole_width = size[0], whole_height = size[1]
        cdef Pixels pixels = Pixels.__new__(Pixels)
        check_span(left, width, whole_width)
        check_span(top, height, whole_height)
        pixels.fields = lp_pixels(NULL, 0, 0, 0, left, top, width, height, True)
        if self.library != NULL:
            with nogil:
                pixels.memory = lp_decode_jpeg(self.library, data, length, whole_width, whole_height, &pixels.fields)
        return None if pixels.memory == NULL else pixels


@cython.final
@cython.no_gc
@cython.internal
@cython.freelist(8)
cdef class Axis:
    """For each place along it, the place in the source or, if that is to be resized, in the result of resizing."""
    cdef int *places
    cdef int length
    cdef int start, inputs, outputs  # the source's part that is resized, and its new length

    def __dealloc__(self):
        free(self.places)

    cdef void crop(self, int start, int length) noexcept:
        memmove(self.places, self.places + start, length * sizeof(int))
        self.length = length

    cdef void flip(self) noexcept:
        cdef int i, last = self.length - 1
        for i in range(self.length // 2):
            self.places[i], self.places[last - i] = self.places[last - i], self.places[i]

    cdef int pad(self, int before, int after, str mode) except -1:
        cdef int i, last = self.length - 1
        cdef bint fills = mode == "constant", repeats = mode == "edge", skips_edge = mode == "reflect"
        cdef int *places = <int *>allocate((self.length + before + after) * sizeof(int))
        memcpy(places + before, self.places, self.length * sizeof(int))
        for i in range(before):
            places[before - 1 - i] = LP_FILL if fills else self.places[0 if repeats else i + skips_edge]
        for i in range(after):
            places[before + last + 1 + i] = LP_FILL if fills else self.places[last - (0 if repeats else i + skips_edge)]
        free(self.places)
        self.places, self.length = places, self.length + before + after
        return 0

    cdef bint is_a_run(self) noexcept:
        cdef int i
        for i in range(self.length):
            if self.places[i] != self.places[0] + i or self.places[i] == LP_FILL:
                return False
        return True

    cdef (int, int) extent(self) noexcept:
        """The first place that is used, and how many."""
        cdef int i, low = LONGEST, high = LP_FILL
        for i in range(self.length):
            if self.places[i] != LP_FILL:
                low, high = min(low, self.places[i]), max(high, self.places[i])
        if high == LP_FILL:
            low = high = 0
        return low, high - low + 1


cdef Axis new_axis(int length, int first=0):
    cdef int i
    cdef Axis axis = Axis.__new__(Axis)
    check_span(0, length, LONGEST)
    axis.places, axis.length = <int *>allocate(length * sizeof(int)), length
    for i in range(length):
        axis.places[i] = first + i
    return axis


cdef Axis resized_axis(Axis old, int length):
    cdef Axis axis = new_axis(length)
    axis.start, axis.inputs, axis.outputs = old.places[0], old.length, length
    return axis


cdef Pixels gathered(Pixels source, Axis columns, Axis rows, const uint8_t *fill):
    cdef Pixels result = new_pixels(0, 0, columns.length, rows.length)
    pack(result, source, columns, rows, fill)
    return result


cdef void pack(Pixels to, Pixels source, Axis columns, Axis rows, const uint8_t *fill) noexcept:
    cdef lp_selection selection
    selection.columns, selection.rows = columns.places, rows.places
    memcpy(selection.fill, fill, 3)
    with nogil:
        lp_pack_pixels(to.fields.data, columns.length, rows.length, &source.fields, &selection)


cdef void write(lp_view *to, Pixels source, Axis columns, Axis rows, const uint8_t *fill, const char *table,
                int64_t batch_size=0) noexcept:
    cdef lp_selection selection
    selection.columns, selection.rows = columns.places, rows.places
    memcpy(selection.fill, fill, 3)
    with nogil:
        lp_write_pixels(to, &source.fields, &selection, table, batch_size, vectors)


@cython.final
cdef class Picture:
    """`source` is asked once, by left, top, width and height, for the part that is needed. For one thread only."""

    cdef object source
    cdef Axis columns, rows
    cdef int filter  # 0 unless resizing is due
    cdef bint down_first, like_torch
    cdef uint8_t[3] fill
    cdef readonly int channels
    cdef readonly bint padded, changed

    def __cinit__(self, source, int width, int height, int channels):
        if channels != 1 and channels != 3:
            raise ValueError("a picture has 1 or 3 channels")
        self.source, self.columns, self.rows, self.channels = source, new_axis(width), new_axis(height), channels

    @property
    def size(self):
        return self.columns.length, self.rows.length

    def crop(self, int left, int top, int width, int height):
        check_span(left, width, self.columns.length)
        check_span(top, height, self.rows.length)
        self.columns.crop(left, width)
        self.rows.crop(top, height)
        self.changed = True

    def flip(self, bint vertically):
        (self.rows if vertically else self.columns).flip()
        self.changed = True

    def pad(self, int left, int top, int right, int bottom, str mode not None, bytes fill not None):
        """`mode` is one of NumPy's: constant, edge, reflect or symmetric."""
        cdef bint mirrors = mode != "constant" and mode != "edge"
        if min(left, top, right, bottom) < 0 or len(fill) != 3:
            raise ValueError("padding can't be negative, and its fill has 3 bytes")
        if mirrors and (max(left, right) >= self.columns.length or max(top, bottom) >= self.rows.length):
            raise ValueError("mirrored padding must be narrower than the picture")
        check_span(<int64_t>left + right, self.columns.length, LONGEST)
        check_span(<int64_t>top + bottom, self.rows.length, LONGEST)
        if mode == "constant":
            if self.padded and memcmp(self.fill, <char *>fill, 3):
                self.flatten()
            memcpy(self.fill, <char *>fill, 3)
        self.columns.pad(left, right, mode)
        self.rows.pad(top, bottom, mode)
        self.padded = self.changed = True

    def resize(self, int width, int height, int filter, bint down_first, bint like_torch=False):
        if filter != LP_BILINEAR and filter != LP_BICUBIC:
            raise ValueError("the filter must be bilinear or bicubic")
        if width == self.columns.length and height == self.rows.length:
            return
        if self.filter or not (self.columns.is_a_run() and self.rows.is_a_run()):
            self.flatten()
        self.columns, self.rows = resized_axis(self.columns, width), resized_axis(self.rows, height)
        self.filter, self.down_first, self.like_torch, self.changed = filter, down_first, like_torch, True

    def enhance(self, list changes not None):
        """Each is 0 for brightness, 1 for contrast or 2 for saturation, and a factor."""
        cdef int kind
        cdef float factor
        cdef int64_t count = <int64_t>self.columns.length * self.rows.length
        self.flatten()
        cdef Pixels pixels = self.source
        self.changed = True
        for kind, factor in changes:
            if not (0 <= kind <= 2 and 0 <= factor <= 1e6):
                raise ValueError("expected one of three kinds, and a factor from 0 to a million")
            with nogil:
                lp_enhance(pixels.fields.data, count, kind, factor, vectors)

    cpdef int flatten(self) except -1:
        """Does all that was noted, into memory of its own."""
        self.source = gathered(self.resolve(), self.columns, self.rows, self.fill)
        self.columns, self.rows = new_axis(self.columns.length), new_axis(self.rows.length)
        return 0

    cdef Pixels read(self, int left, int top, int width, int height):
        cdef Pixels pixels = self.source if type(self.source) is Pixels else self.source(left, top, width, height)
        if pixels is None:
            raise TypeError("the source gave no pixels")
        check_span(left - pixels.fields.left, width, pixels.fields.width)
        check_span(top - pixels.fields.top, height, pixels.fields.height)
        return pixels

    cdef Pixels resolve(self):
        """Reads and resizes, after which only selecting is left."""
        cdef int left, width, top, height
        left, width = self.columns.extent()
        top, height = self.rows.extent()
        self.source = self.resample(left, top, width, height) if self.filter else self.read(left, top, width, height)
        self.filter = 0
        return self.source

    cdef Pixels resample(self, int left, int top, int width, int height):
        cdef lp_weights across, down
        cdef Pixels source, result = new_pixels(left, top, width, height)
        cdef const uint8_t *corner
        cdef Axis columns = self.columns, rows = self.rows
        cdef int failed = lp_weigh(&across, self.filter, self.like_torch, columns.inputs, columns.outputs, left, width)
        failed |= lp_weigh(&down, self.filter, self.like_torch, rows.inputs, rows.outputs, top, height)
        try:
            if failed:
                raise Unsure if failed == LP_UNSURE else MemoryError
            left, width = self.columns.start + across.begin, across.end - across.begin
            top, height = self.rows.start + down.begin, down.end - down.begin
            source = self.read(left, top, width, height)
            if not source.fields.is_packed:
                source, left, top = gathered(source, new_axis(width, left), new_axis(height, top), self.fill), 0, 0
            corner = source.fields.data + (top - source.fields.top) * source.fields.row
            corner += 4 * (left - source.fields.left)
            with nogil:
                failed = lp_resample(result.fields.data, corner, source.fields.row, &across, &down, self.down_first,
                                     vectors)
            if failed:
                raise MemoryError
            return result
        finally:
            lp_free_weights(&across)
            lp_free_weights(&down)

    cdef int inspect_table(self, table, lp_view *view) except -2:
        cdef int code = inspect(table, view)
        if code == NOT_A_LEAF or code == OTHER_DTYPE or view.itemsize not in (1, 2, 4, 8):
            raise ValueError("a look-up table must hold plain numbers")
        if view.ndim != 2 or view.shape[0] != self.channels or view.shape[1] != 256 or not lp_view_is_contiguous(view):
            raise ValueError("a look-up table has 256 entries for each channel")
        return code

    def write(self, target, table=None):
        """Into channels by rows by columns, with any strides. `table` has the values of 256 bytes for each channel."""
        cdef lp_view view, entries
        cdef int code = inspect(target, &view)
        entries.data, entries.itemsize = NULL, 1
        if table is not None:
            self.inspect_table(table, &entries)
        if code == NOT_A_LEAF or code == OTHER_DTYPE or view.ndim != 3 or view.itemsize != entries.itemsize:
            raise ValueError("the target must have 3 axes, and items like the table's")
        if view.shape[0] != self.channels or view.shape[1] != self.rows.length or view.shape[2] != self.columns.length:
            raise ValueError("the target must have the picture's channels, rows and columns")
        write(&view, self.resolve(), self.columns, self.rows, self.fill, entries.data)

    def pack(self, Pixels target not None):
        """Into pixels of four bytes."""
        if not target.fields.is_packed or target.fields.row != 4 * target.fields.width:
            raise ValueError("the target must be packed")
        if (target.fields.width, target.fields.height) != self.size:
            raise ValueError("the target must have the picture's size")
        pack(target, self.resolve(), self.columns, self.rows, self.fill)

    def defer(self, table, strides, model, make):
        """Does all that can fail, and leaves the writing until the batch has a row for it. Change nothing later."""
        cdef lp_view entries
        cdef int axis
        cdef DeferredPicture deferred = DeferredPicture.__new__(DeferredPicture)
        deferred.code = self.inspect_table(table, &entries)
        cdef Pixels read = self.resolve()
        if <int64_t>read.fields.width * read.fields.height > <int64_t>2 * self.columns.length * self.rows.length:
            self.flatten()  # a whole batch of these may be waiting
        deferred.pixels, deferred.picture, deferred.table, deferred.entries = self.source, self, table, entries.data
        deferred.model, deferred.maker = model, make
        deferred.view.ndim, deferred.view.itemsize = 3, entries.itemsize
        deferred.view.shape[0], deferred.view.shape[1] = self.channels, self.rows.length
        deferred.view.shape[2] = self.columns.length
        for axis in range(3):
            deferred.view.strides[axis] = strides[axis] * entries.itemsize
        return deferred


@cython.final
@cython.internal
cdef class DeferredPicture(Deferred):
    cdef Picture picture
    cdef Pixels pixels
    cdef object table, maker
    cdef const char *entries

    cdef void write(self, char *to, int64_t batch_size) noexcept:
        cdef lp_view view = self.view
        view.data = to
        lp_view_set_contiguous(&view)
        write(&view, self.pixels, self.picture.columns, self.picture.rows, self.picture.fill, self.entries, batch_size)

    def make(self):
        return self.maker(self.picture)
