#include "gather.h"

#include <stdlib.h>
#include <string.h>

#include "convert.h"

#define AHEAD 12        /* rows */
#define AHEAD_BYTES 256 /* of each; the hardware follows a longer row by itself */
#define AT_ONCE 16384   /* bytes that are gathered and then cast, while they are in the nearest cache */

static inline void gather_runs(char *to, const char *from, int64_t stride, const int64_t *rows, int64_t count,
                               size_t run) {
    for (int64_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            for (size_t line = 0; line < run && line < AHEAD_BYTES; line += 64)
                __builtin_prefetch(from + rows[i + AHEAD] * stride + line);
        memcpy(to + (size_t)i * run, from + rows[i] * stride, run);
    }
}

void lp_gather(char *to, const lp_view *column, const int64_t *rows, int64_t count, int64_t batch_bytes) {
    lp_view row = {.ndim = column->ndim - 1, .itemsize = column->itemsize};
    memcpy(row.shape, column->shape + 1, sizeof(int64_t) * (size_t)row.ndim);
    memcpy(row.strides, column->strides + 1, sizeof(int64_t) * (size_t)row.ndim);
    int64_t run = lp_view_bytes(&row), stride = column->strides[0];
    if (run >= 2048 || !lp_view_is_contiguous(&row)) {
        for (int64_t i = 0; i < count; i++) {
            row.data = column->data + rows[i] * stride;
            lp_copy_compact(to + i * run, &row, batch_bytes);
        }
        return;
    }
    /* A constant run lets the compiler turn each memcpy into one move. */
    switch (run) {
    case 1: gather_runs(to, column->data, stride, rows, count, 1); break;
    case 2: gather_runs(to, column->data, stride, rows, count, 2); break;
    case 4: gather_runs(to, column->data, stride, rows, count, 4); break;
    case 8: gather_runs(to, column->data, stride, rows, count, 8); break;
    default: gather_runs(to, column->data, stride, rows, count, (size_t)run);
    }
}

bool lp_gather_as(char *to, int to_type, int64_t to_row, const lp_view *column, int from_type, const int64_t *rows,
                  int64_t count) {
    int64_t items = 1;
    for (int axis = 1; axis < column->ndim; axis++)
        items *= column->shape[axis];
    const int64_t run = items * column->itemsize, most = run < AT_ONCE ? AT_ONCE / run : 1;
    char *between = malloc((size_t)(most * run));
    bool fits = between != NULL;
    for (int64_t done = 0; fits && done < count; done += most) {
        const int64_t step = count - done < most ? count - done : most;
        lp_gather(between, column, rows + done, step, 0);
        fits = lp_convert(to + done * to_row, to_type, between, from_type, step * items);
    }
    free(between);
    return fits;
}

void lp_look_up(int64_t *indices, int64_t count, const char *table, int64_t stride) {
    for (int64_t i = 0; i < count; i++)
        memcpy(&indices[i], table + indices[i] * stride, sizeof *indices);
}
