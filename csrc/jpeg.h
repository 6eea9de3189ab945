/* Decoding part of a JPEG with a libjpeg-turbo that is already in the process. Nothing here needs the GIL. */
#ifndef LP_JPEG_H
#define LP_JPEG_H

#include <stdbool.h>
#include <stddef.h>

#include "pixels.h"

typedef struct lp_jpeg lp_jpeg;

/* The library that the loaded shared object at `path` is linked to, or NULL if it won't do. Free it with free(). */
lp_jpeg *lp_find_jpeg(const char *path);

/* Decodes at least the rectangle that `pixels` names, of an image that must be `width` by `height`, to RGB in four
   bytes. Returns the memory, to be freed with free(), or NULL if anything at all is unusual about the file. */
void *lp_decode_jpeg(const lp_jpeg *library, const uint8_t *file, size_t size, int width, int height, lp_pixels *pixels);

/* Whether it has one scan, and nothing in it makes Pillow raise. That is far quicker to tell than to decode it. */
bool lp_is_sound_jpeg(const lp_jpeg *library, const uint8_t *file, size_t size, int width, int height);

#endif
