/* A rectangle of 8-bit pixels, and writing a selection of them through a look-up table. Nothing here needs the GIL. */
#ifndef LP_PIXELS_H
#define LP_PIXELS_H

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"

typedef struct {
    uint8_t *data;
    int64_t row, pixel, channel; /* strides, in bytes */
    int left, top, width, height; /* where it lies in its image */
    bool is_packed; /* four bytes to a pixel, all of which may be read */
} lp_pixels;

#define LP_FILL (-1)

/* Crops, flips and padding all come to this: for each column and row of the result, the image's, or LP_FILL. */
typedef struct {
    const int *columns, *rows;
    uint8_t fill[3];
} lp_selection;

/* `to` is channels by rows by columns, with 1 or 3 channels and items of 1, 2, 4 or 8 bytes. `table` has 256 such
   items for each channel; NULL keeps the bytes. `batch_bytes` is as in copy.h. */
void lp_write_pixels(const lp_view *to, const lp_pixels *from, const lp_selection *selection, const char *table,
                     int64_t batch_bytes, bool vectors);

/* The same for a result of `width` by `height` pixels of four bytes, as Pillow keeps them. */
void lp_pack_pixels(uint8_t *to, int width, int height, const lp_pixels *from, const lp_selection *selection);

bool lp_has_vectors(void);

/* The same, for the usual case only: planes of 4-byte items from a run of 4-byte pixels. False for any other. */
bool lp_write_pixels_avx2(const lp_view *to, const lp_pixels *from, const lp_selection *selection, const char *table,
                          bool uncached);

/* Makes pixels of four bytes from `count` of three. Returns how many it did: all but the last few, or none. */
int lp_widen_pixels_avx2(uint8_t *to, const uint8_t *from, int count);

#endif
