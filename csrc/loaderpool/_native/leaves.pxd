from libc.stdint cimport int64_t

cdef extern from "copy.h" nogil:
    enum: LP_MAX_DIMS
    ctypedef struct lp_view:
        char *data
        int ndim
        int64_t itemsize
        int64_t[32] shape
        int64_t[32] strides
    int64_t lp_view_bytes(const lp_view *view)
    bint lp_view_is_contiguous(const lp_view *view)
    bint lp_view_is_dense(const lp_view *view)
    bint lp_view_overlaps(const lp_view *view)
    void lp_view_set_contiguous(lp_view *view)
    void lp_copy_bytes(char *to, const char *source, int64_t size, int64_t batch_size)
    void lp_copy_compact(char *to, const lp_view *source, int64_t batch_size)

# A leaf's code is NumPy's type number for plain numbers, or one of these.
cdef enum:
    NOT_A_LEAF = -1
    OTHER_DTYPE = 255  # an array whose dtype has to travel beside it
    FIRST_TENSOR = 256  # plus an index into the table of torch's dtypes

cdef class LeafToSend:
    cdef lp_view view
    cdef int code
    cdef object owner

cdef class Deferred:
    cdef lp_view view
    cdef int code
    cdef readonly object model  # a leaf of the same class
    cdef void write(self, char *to, int64_t batch_size) noexcept

cdef bint knows_tensors() noexcept
cdef bint is_tensor(object value) noexcept
cdef int inspect(object value, lp_view *view) except -2
cdef int inspect_array(object array, lp_view *view) except -2
cdef int inspect_rows(object value, lp_view *view) except -2
cdef bint needs_reducer(object leaf, int code, const lp_view *view) except -1
cdef int as_tensor_code(int code) noexcept
cdef object numpy_dtype(int code)
cdef object leaf_over(int code, object dtype, lp_view *view, object owner)
cdef object copy_of(int code, object dtype, lp_view *view)
cdef object empty_leaf(int code, lp_view *view)
cdef object empty_array(int code, lp_view *view)
cdef void copy_out(char *to, const lp_view *view, bint keep_layout, int64_t batch_size) noexcept
