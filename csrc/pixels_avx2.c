#include "pixels.h"

#ifdef __x86_64__
#include <immintrin.h>

bool lp_has_vectors(void) { return __builtin_cpu_supports("avx2"); }

__attribute__((target("avx2"))) int lp_widen_pixels_avx2(uint8_t *to, const uint8_t *from, int count) {
    const __m128i order = _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1);
    const __m128i opaque = _mm_slli_epi32(_mm_set1_epi32(255), 24);
    int x = 0;
    for (; x + 6 <= count; x += 4) { /* each load reaches into the sixth pixel */
        const __m128i given = _mm_loadu_si128((const __m128i *)(from + 3 * x));
        _mm_storeu_si128((__m128i *)(to + 4 * x), _mm_or_si128(_mm_shuffle_epi8(given, order), opaque));
    }
    return x;
}

static bool is_usual(const lp_view *to, const lp_pixels *from, const lp_selection *selection) {
    const int *columns = selection->columns;
    if (to->itemsize != 4 || to->shape[0] != 3 || to->shape[2] < 8 || to->strides[2] != 4 || !from->is_packed)
        return false;
    const int step = columns[1] > columns[0] ? 1 : -1;
    for (int64_t x = 0; x < to->shape[2]; x++)
        if (columns[x] == LP_FILL || columns[x] != columns[0] + step * x)
            return false;
    for (int64_t y = 0; y < to->shape[1]; y++)
        if (selection->rows[y] == LP_FILL)
            return false;
    return true;
}

__attribute__((target("avx2"))) bool lp_write_pixels_avx2(const lp_view *to, const lp_pixels *from,
                                                          const lp_selection *selection, const char *table,
                                                          bool uncached) {
    if (!is_usual(to, from, selection))
        return false;
    const int *columns = selection->columns;
    const int64_t width = to->shape[2];
    const int64_t step = 4 * (columns[1] - columns[0]);
    uncached &= ((uintptr_t)to->data | to->strides[0] | to->strides[1] | 4 * width) % 32 == 0;
    for (int64_t y = 0; y < to->shape[1]; y++) {
        const uint8_t *line = from->data + (selection->rows[y] - from->top) * from->row;
        for (int channel = 0; channel < 3; channel++) {
            const int *entries = (const int *)table + 256 * channel;
            char *out = to->data + channel * to->strides[0] + y * to->strides[1];
            for (int64_t next = 0; next < width; next += 8) {
                const int64_t x = next + 8 > width ? width - 8 : next; /* the last eight overlap those before */
                const uint8_t *in = line + 4 * (int64_t)(columns[x] - from->left) + channel;
                /* The gather instruction takes longer than this. */
                __m256i values = _mm256_setr_epi32(entries[in[0]], entries[in[step]], entries[in[2 * step]],
                                                   entries[in[3 * step]], entries[in[4 * step]], entries[in[5 * step]],
                                                   entries[in[6 * step]], entries[in[7 * step]]);
                if (uncached)
                    _mm256_stream_si256((__m256i *)(out + 4 * x), values);
                else
                    _mm256_storeu_si256((__m256i *)(out + 4 * x), values);
            }
        }
    }
    _mm_sfence();
    return true;
}

#else

bool lp_has_vectors(void) { return false; }

int lp_widen_pixels_avx2(uint8_t *to, const uint8_t *from, int count) { return 0; }

bool lp_write_pixels_avx2(const lp_view *to, const lp_pixels *from, const lp_selection *selection, const char *table,
                          bool uncached) {
    return false;
}

#endif
