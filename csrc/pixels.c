#include "pixels.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE void put(char *to, const char *table, int channel, uint8_t value, int size) {
    if (table)
        memcpy(to, table + (channel * 256 + value) * size, size);
    else
        *to = (char)value;
}

/* The last three arguments are constants at each call, so that the compiler makes a loop for each case. */
INLINE void write_all(const lp_view *to, const lp_pixels *from, const lp_selection *selection, const char *table,
                      int size, int channels) {
    const int64_t plane = to->strides[0], step = to->strides[2], width = to->shape[2];
    const int64_t pixel = from->pixel, channel = from->channel, left = from->left;
    const int *columns = selection->columns;
    for (int64_t y = 0; y < to->shape[1]; y++) {
        const int row = selection->rows[y];
        const uint8_t *line = row == LP_FILL ? NULL : from->data + (row - from->top) * from->row;
        char *out = to->data + y * to->strides[1];
        for (int64_t x = 0; x < width; x++, out += step) {
            uint8_t values[3];
            if (__builtin_expect(line && columns[x] != LP_FILL, 1)) {
                const uint8_t *in = line + (columns[x] - left) * pixel;
                values[0] = in[0];
                if (channels == 3)
                    values[1] = in[channel], values[2] = in[2 * channel];
            } else {
                values[0] = selection->fill[0], values[1] = selection->fill[1], values[2] = selection->fill[2];
            }
            put(out, table, 0, values[0], size);
            if (channels == 3) {
                put(out + plane, table, 1, values[1], size);
                put(out + 2 * plane, table, 2, values[2], size);
            }
        }
    }
}

INLINE void write_sized(const lp_view *to, const lp_pixels *from, const lp_selection *selection, const char *table,
                        int size) {
    if (to->shape[0] == 3)
        write_all(to, from, selection, table, size, 3);
    else
        write_all(to, from, selection, table, size, 1);
}

void lp_pack_pixels(uint8_t *to, int width, int height, const lp_pixels *from, const lp_selection *selection) {
    const uint8_t fill[4] = {selection->fill[0], selection->fill[1], selection->fill[2], 255}, last[4] = {0, 0, 0, 255};
    const int64_t pixel = from->pixel, channel = from->channel, left = from->left;
    /* Up to this column, a pixel can be read as one word. */
    const int64_t words_end = from->is_packed ? left + from->width : left + (pixel == 3 && channel == 1) * (from->width - 1);
    const int *columns = selection->columns;
    bool widens = pixel == 3 && channel == 1 && lp_has_vectors();
    for (int x = 0; x < width; x++)
        widens &= columns[x] != LP_FILL && columns[x] == columns[0] + x;
    uint32_t opaque, word;
    memcpy(&opaque, last, 4);
    for (int y = 0; y < height; y++) {
        const int row = selection->rows[y];
        const uint8_t *line = row == LP_FILL ? NULL : from->data + (row - from->top) * from->row;
        int x = widens && line ? lp_widen_pixels_avx2(to, line + (columns[0] - left) * 3, width) : 0;
        for (to += 4 * x; x < width; x++, to += 4) {
            const int column = columns[x];
            if (__builtin_expect(!line || column == LP_FILL, 0)) {
                memcpy(to, fill, 4);
            } else if (column < words_end) {
                memcpy(&word, line + (column - left) * pixel, 4);
                word |= opaque;
                memcpy(to, &word, 4);
            } else {
                const uint8_t *in = line + (column - left) * pixel;
                to[0] = in[0], to[1] = in[channel], to[2] = in[2 * channel], to[3] = 255;
            }
        }
    }
}

void lp_write_pixels(const lp_view *to, const lp_pixels *from, const lp_selection *selection, const char *table,
                     int64_t batch_bytes, bool vectors) {
    if (vectors && table && lp_write_pixels_avx2(to, from, selection, table, batch_bytes >= LP_UNCACHED_BATCH))
        return;
    if (!table)
        write_sized(to, from, selection, NULL, 1);
    else if (to->itemsize == 1)
        write_sized(to, from, selection, table, 1);
    else if (to->itemsize == 2)
        write_sized(to, from, selection, table, 2);
    else if (to->itemsize == 4)
        write_sized(to, from, selection, table, 4);
    else
        write_sized(to, from, selection, table, 8);
}
