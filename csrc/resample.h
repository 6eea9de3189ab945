/* Antialiased resizing of pixels of four bytes, with the same bits as Pillow or torch. Nothing here needs the GIL or
   keeps a state. Failures are a lack of memory, and return -1. */
#ifndef LP_RESAMPLE_H
#define LP_RESAMPLE_H

#include <stdbool.h>
#include <stdint.h>

#include "pixels.h"

enum { LP_BILINEAR = 2, LP_BICUBIC = 3 }; /* Pillow's numbers */

#define LP_UNSURE 1
#define LP_WEIGHT_BITS 22
#define LP_LOW_BITS 11

/* How `count` neighbouring results along one axis are made from the inputs `begin` to `end`. */
typedef struct {
    int count, begin, end;
    int taps;   /* inputs for each result, or 0 if this axis keeps its size */
    int *first; /* of each result's inputs, counted from `begin` */
    /* A weight is too wide for a 16-bit multiplication, so it is high << LP_LOW_BITS plus low. */
    int16_t *low, *high;
} lp_weights;

/* For the results from `offset` on, where `inputs` pixels are resized to `outputs`.

   `like_torch` gives the weights that torch uses for bytes: of as many bits as let the axis's largest fit an int16. Where
   one lies halfway between two, it depends on how torch was compiled, and the result is LP_UNSURE. */
int lp_weigh(lp_weights *weights, int filter, bool like_torch, int inputs, int outputs, int offset, int count);
void lp_free_weights(lp_weights *weights);

/* `from` starts at each axis's `begin`. Each pass rounds to bytes, so their order matters. */
int lp_resample(uint8_t *to, const uint8_t *from, int64_t from_row, const lp_weights *across, const lp_weights *down,
                bool down_first, bool vectors);

/* These need an even number of taps. They return how many rows, or how many bytes of each row, they have done. */
int lp_across_avx2(uint8_t *to, const uint8_t *from, int64_t from_row, int rows, const lp_weights *weights);
int64_t lp_down_avx2(uint8_t *to, const uint8_t *from, int64_t from_row, int64_t bytes, const lp_weights *weights);

#endif
