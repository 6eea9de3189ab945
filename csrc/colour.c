#include "colour.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define GREY(v) ((((v) & 255) * 19595 + ((v) >> 8 & 255) * 38470 + ((v) >> 16 & 255) * 7471 + 0x8000) >> 16)

enum { LANES = 8, OWN_GREY = -1 };
typedef int32_t words __attribute__((vector_size(4 * LANES)));
typedef float reals __attribute__((vector_size(4 * LANES)));

INLINE int64_t sum_greys(const uint8_t *pixels, int64_t count) {
    words given = {0};
    int64_t sum = 0;
    memcpy(&given, pixels, 4 * count);
    const words greys = GREY(given);
    for (int lane = 0; lane < LANES; lane++)
        sum += greys[lane];
    return sum;
}

INLINE void blend(uint8_t *pixels, int64_t count, int level, float factor) {
    words given = {0}, result = {0};
    memcpy(&given, pixels, 4 * count);
    const words base = level == OWN_GREY ? GREY(given) : result + level;
    for (int shift = 0; shift < 24; shift += 8) {
        const reals apart = __builtin_convertvector((given >> shift & 255) - base, reals);
        const words value = __builtin_convertvector(__builtin_convertvector(base, reals) + factor * apart, words);
        result |= (((value & (value > 0)) | (value > 255)) & 255) << shift;
    }
    memcpy(pixels, &result, 4 * count);
}

INLINE void enhance(uint8_t *pixels, int64_t count, int kind, float factor) {
    const int64_t rest = count % LANES, whole = count - rest;
    int level = kind == LP_SATURATION ? OWN_GREY : 0;
    if (kind == LP_CONTRAST) {
        int64_t sum = sum_greys(pixels + 4 * whole, rest);
        for (int64_t i = 0; i < whole; i += LANES)
            sum += sum_greys(pixels + 4 * i, LANES);
        level = (int)((double)sum / (double)count + 0.5);
    }
    for (int64_t i = 0; i < whole; i += LANES)
        blend(pixels + 4 * i, LANES, level, factor);
    blend(pixels + 4 * whole, rest, level, factor);
}

#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
static void enhance_with_vectors(uint8_t *pixels, int64_t count, int kind, float factor) {
    enhance(pixels, count, kind, factor);
}

void lp_enhance(uint8_t *pixels, int64_t count, int kind, float factor, bool vectors) {
    if (vectors)
        enhance_with_vectors(pixels, count, kind, factor);
    else
        enhance(pixels, count, kind, factor);
}
