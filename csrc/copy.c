#include "copy.h"

#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* A shorter piece doesn't repay the fence. */
#define UNCACHED_PIECE 2048

int64_t lp_view_bytes(const lp_view *view) {
    int64_t bytes = view->itemsize;
    bool empty = false;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] == 0)
            empty = true;
        else if (view->shape[axis] < 0 || __builtin_mul_overflow(bytes, view->shape[axis], &bytes))
            return -1;
    }
    return empty ? 0 : bytes;
}

/* Counts the leading axes that remain once the contiguous tail is taken as one run of bytes. */
static int outer_axes(const lp_view *view, int64_t *run) {
    int axes = view->ndim;
    *run = view->itemsize;
    while (axes > 0 && (view->shape[axes - 1] == 1 || view->strides[axes - 1] == *run))
        *run *= view->shape[--axes];
    return axes;
}

bool lp_view_is_contiguous(const lp_view *view) {
    int64_t run;
    return outer_axes(view, &run) == 0;
}

bool lp_view_is_dense(const lp_view *view) {
    int64_t bytes = lp_view_bytes(view);
    if (bytes <= 0)
        return false;
    /* Each pass looks for the axis that steps over all the axes found so far. */
    for (int64_t run = view->itemsize; run < bytes;) {
        int axis = view->ndim - 1;
        while (axis >= 0 && (view->shape[axis] == 1 || view->strides[axis] != run))
            axis--;
        if (axis < 0)
            return false;
        run *= view->shape[axis];
    }
    return true;
}

bool lp_view_overlaps(const lp_view *view) {
    int64_t bytes = lp_view_bytes(view), extent = view->itemsize;
    for (int axis = 0; bytes > 0 && axis < view->ndim; axis++)
        extent += (view->shape[axis] - 1) * llabs(view->strides[axis]);
    return extent < bytes;
}

void lp_view_set_contiguous(lp_view *view) {
    int64_t stride = view->itemsize;
    for (int axis = view->ndim - 1; axis >= 0; axis--) {
        view->strides[axis] = stride;
        if (view->shape[axis] > 1)
            stride *= view->shape[axis];
    }
}

void lp_copy_bytes(char *to, const char *from, int64_t bytes, int64_t batch_bytes) {
#ifdef __SSE2__
    /* memcpy sees one sample at a time, so it would read every destination line before writing it. */
    if (batch_bytes >= LP_UNCACHED_BATCH && bytes >= UNCACHED_PIECE) {
        int64_t done = (int64_t)(-(uintptr_t)to & 63);
        memcpy(to, from, (size_t)done);
        for (; done + 64 <= bytes; done += 64) {
            const __m128i *in = (const __m128i *)(from + done);
            __m128i *out = (__m128i *)(to + done);
            __m128i a = _mm_loadu_si128(in), b = _mm_loadu_si128(in + 1);
            __m128i c = _mm_loadu_si128(in + 2), d = _mm_loadu_si128(in + 3);
            _mm_stream_si128(out, a);
            _mm_stream_si128(out + 1, b);
            _mm_stream_si128(out + 2, c);
            _mm_stream_si128(out + 3, d);
        }
        _mm_sfence();
        memcpy(to + done, from + done, (size_t)(bytes - done));
        return;
    }
#else
    (void)batch_bytes;
#endif
    if (bytes > 0)
        memcpy(to, from, (size_t)bytes);
}

static inline void gather(char *to, const char *from, int64_t count, int64_t stride, size_t run) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + (size_t)i * run, from + i * stride, run);
}

/* Every third item of four bytes, as for one colour of floats whose channels come last. Returns how many it did. */
static int64_t gather_thirds(char *to, const char *from, int64_t count, bool uncached) {
    int64_t done = 0;
#ifdef __SSE2__
    uncached &= (uintptr_t)to % 16 == 0 && count % 4 == 0;
    for (; done + 4 <= count; done += 4, from += 48, to += 16) {
        const __m128 low = _mm_castsi128_ps(_mm_loadu_si128((const __m128i *)from));
        const __m128 high = _mm_castsi128_ps(_mm_loadu_si128((const __m128i *)(from + 24)));
        const __m128i items = _mm_castps_si128(_mm_shuffle_ps(low, high, _MM_SHUFFLE(3, 0, 3, 0)));
        if (uncached)
            _mm_stream_si128((__m128i *)to, items);
        else
            _mm_storeu_si128((__m128i *)to, items);
    }
#endif
    return done;
}

/* A constant run lets the compiler turn each memcpy into one move. */
static void gather_row(char *to, const char *from, int64_t count, int64_t stride, int64_t run, bool uncached) {
    if (run == 4 && stride == 12) {
        const int64_t done = gather_thirds(to, from, count, uncached);
        to += 4 * done, from += 12 * done, count -= done;
    }
    switch (run) {
    case 1: gather(to, from, count, stride, 1); break;
    case 2: gather(to, from, count, stride, 2); break;
    case 3: gather(to, from, count, stride, 3); break;
    case 4: gather(to, from, count, stride, 4); break;
    case 8: gather(to, from, count, stride, 8); break;
    default: gather(to, from, count, stride, (size_t)run);
    }
}

void lp_copy_compact(char *to, const lp_view *from, int64_t batch_bytes) {
    int64_t run;
    int row_axis = outer_axes(from, &run) - 1;
    if (row_axis < 0) {
        lp_copy_bytes(to, from->data, run, batch_bytes);
        return;
    }
    int64_t bytes = lp_view_bytes(from);
    int64_t index[LP_MAX_DIMS] = {0};
    int64_t offset = 0;
    const bool uncached = batch_bytes >= LP_UNCACHED_BATCH && bytes >= UNCACHED_PIECE;
    for (int64_t done = 0; done < bytes; done += run * from->shape[row_axis]) {
        gather_row(to + done, from->data + offset, from->shape[row_axis], from->strides[row_axis], run, uncached);
        for (int axis = row_axis - 1; axis >= 0; axis--) {
            if (++index[axis] < from->shape[axis]) {
                offset += from->strides[axis];
                break;
            }
            offset -= (index[axis] - 1) * from->strides[axis];
            index[axis] = 0;
        }
    }
#ifdef __SSE2__
    if (uncached)
        _mm_sfence();
#endif
}
