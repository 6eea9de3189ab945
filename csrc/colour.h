/* Pillow's changes of brightness, contrast and saturation, in place on pixels of four bytes. */
#ifndef LP_COLOUR_H
#define LP_COLOUR_H

#include <stdbool.h>
#include <stdint.h>

/* What a pixel is blended with: black, the whole image's mean grey, or its own grey. */
enum { LP_BRIGHTNESS, LP_CONTRAST, LP_SATURATION };

/* `count` is at least 1, and `factor` lies between 0 and a million. */
void lp_enhance(uint8_t *pixels, int64_t count, int kind, float factor, bool vectors);

#endif
