/* Strided views of memory, and copies of them. Nothing here needs the GIL. */
#ifndef LP_COPY_H
#define LP_COPY_H

#include <stdbool.h>
#include <stdint.h>

#define LP_MAX_DIMS 32 /* the most that NumPy 1.26 can represent */
/* A batch this large has left the cache before anyone reads it. */
#define LP_UNCACHED_BATCH (4 << 20)

typedef struct {
    char *data;
    int ndim;
    int64_t itemsize;
    int64_t shape[LP_MAX_DIMS];
    int64_t strides[LP_MAX_DIMS]; /* in bytes */
} lp_view;

/* The bytes of all elements, or -1 if the shape is negative or overflows. */
int64_t lp_view_bytes(const lp_view *view);

bool lp_view_is_contiguous(const lp_view *view);

/* True if the elements fill lp_view_bytes() bytes from `data` on, in any order of axes. */
bool lp_view_is_dense(const lp_view *view);

/* Whether the memory from its first byte to its last is smaller than its elements, as after expand(). */
bool lp_view_overlaps(const lp_view *view);

void lp_view_set_contiguous(lp_view *view);

/* `batch_bytes` is the size of all that the caller is filling; it decides whether to use the cache. */
void lp_copy_bytes(char *to, const char *from, int64_t bytes, int64_t batch_bytes);

/* Writes the elements of `from` to `to` in C order. */
void lp_copy_compact(char *to, const lp_view *from, int64_t batch_bytes);

#endif
