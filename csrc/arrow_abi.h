/* An array in Arrow's C data interface, whose layout is fixed for good. */
#ifndef LP_ARROW_ABI_H
#define LP_ARROW_ABI_H

#include <stdint.h>

typedef struct lp_arrow_array {
    int64_t length, null_count, offset, n_buffers, n_children;
    void **buffers;
    struct lp_arrow_array **children;
} lp_arrow_array;

#endif
