/* The two passes of resample.c with AVX2. vpmaddwd takes two taps at a time, once for each half of their weights. */
#include "resample.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))

typedef struct {
    __m256i low, high;
} halves;

AVX2 static inline halves weight_pair(const lp_weights *weights, size_t at) {
    int32_t low, high;
    memcpy(&low, weights->low + at, 4);
    memcpy(&high, weights->high + at, 4);
    return (halves){_mm256_set1_epi32(low), _mm256_set1_epi32(high)};
}

AVX2 static inline halves no_sum(void) {
    return (halves){_mm256_set1_epi32(1 << (LP_WEIGHT_BITS - 1)), _mm256_setzero_si256()};
}

AVX2 static inline void add(halves *sum, __m256i pairs, halves weights) {
    sum->low = _mm256_add_epi32(sum->low, _mm256_madd_epi16(pairs, weights.low));
    sum->high = _mm256_add_epi32(sum->high, _mm256_madd_epi16(pairs, weights.high));
}

AVX2 static inline __m256i rounded(halves sum) {
    return _mm256_srai_epi32(_mm256_add_epi32(sum.low, _mm256_slli_epi32(sum.high, LP_LOW_BITS)), LP_WEIGHT_BITS);
}

/* Two neighbouring pixels from each of two rows, a row to a lane, as 16-bit pairs of one channel. */
AVX2 static inline __m256i pixel_pairs(const uint8_t *upper, const uint8_t *lower) {
    const __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
    int64_t a, b;
    memcpy(&a, upper, 8);
    memcpy(&b, lower, 8);
    return _mm256_shuffle_epi8(_mm256_blend_epi32(_mm256_set1_epi64x(a), _mm256_set1_epi64x(b), 0xF0), order);
}

AVX2 static inline __attribute__((always_inline)) void across(uint8_t *to, const uint8_t *from, int64_t from_row,
                                                              int rows, const lp_weights weights, int taps) {
    const int64_t to_row = 4 * (int64_t)weights.count;
    for (int next = 0; next < rows; next += 4) {
        const int64_t y = next + 4 > rows ? rows - 4 : next; /* the last four overlap those before */
        uint8_t *out = to + y * to_row;
        size_t at = 0;
        for (int x = 0; x < weights.count; x++, out += 4) {
            const uint8_t *in = from + y * from_row + 4 * (int64_t)weights.first[x];
            halves upper = no_sum(), lower = no_sum();
#pragma GCC unroll 2
            for (int tap = 0; tap < taps; tap += 2, at += 2, in += 8) {
                halves pair = weight_pair(&weights, at);
                add(&upper, pixel_pairs(in, in + from_row), pair);
                add(&lower, pixel_pairs(in + 2 * from_row, in + 3 * from_row), pair);
            }
            __m256i words = _mm256_packs_epi32(rounded(upper), rounded(lower));
            __m256i bytes = _mm256_packus_epi16(words, words);
            uint64_t even = _mm256_extract_epi64(bytes, 0), odd = _mm256_extract_epi64(bytes, 2);
            uint32_t second = even >> 32, fourth = odd >> 32;
            memcpy(out, &even, 4);
            memcpy(out + to_row, &odd, 4);
            memcpy(out + 2 * to_row, &second, 4);
            memcpy(out + 3 * to_row, &fourth, 4);
        }
    }
}

AVX2 int lp_across_avx2(uint8_t *to, const uint8_t *from, int64_t from_row, int rows, const lp_weights *weights) {
    if (rows < 4)
        return 0;
    /* Enlarging, and shrinking by up to a half, get loops of their own. */
    if (weights->taps == 2)
        across(to, from, from_row, rows, *weights, 2);
    else if (weights->taps == 4)
        across(to, from, from_row, rows, *weights, 4);
    else
        across(to, from, from_row, rows, *weights, weights->taps);
    return rows;
}

AVX2 int64_t lp_down_avx2(uint8_t *to, const uint8_t *from, int64_t from_row, int64_t bytes, const lp_weights *given) {
    const lp_weights weights = *given;
    const __m256i zero = _mm256_setzero_si256();
    if (bytes < 32)
        return 0;
    for (int y = 0; y < weights.count; y++) {
        for (int64_t next = 0; next < bytes; next += 32) {
            const int64_t x = next + 32 > bytes ? bytes - 32 : next;
            const uint8_t *in = from + weights.first[y] * from_row + x;
            halves a = no_sum(), b = a, c = a, d = a;
            for (int tap = 0; tap < weights.taps; tap += 2) {
                halves pair = weight_pair(&weights, (size_t)y * weights.taps + tap);
                __m256i upper = _mm256_loadu_si256((const __m256i *)(in + tap * from_row));
                __m256i lower = _mm256_loadu_si256((const __m256i *)(in + (tap + 1) * from_row));
                __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
                add(&a, _mm256_unpacklo_epi8(left, zero), pair);
                add(&b, _mm256_unpackhi_epi8(left, zero), pair);
                add(&c, _mm256_unpacklo_epi8(right, zero), pair);
                add(&d, _mm256_unpackhi_epi8(right, zero), pair);
            }
            __m256i left = _mm256_packs_epi32(rounded(a), rounded(b)), right = _mm256_packs_epi32(rounded(c), rounded(d));
            _mm256_storeu_si256((__m256i *)(to + y * bytes + x), _mm256_packus_epi16(left, right));
        }
    }
    return bytes;
}

#else

int lp_across_avx2(uint8_t *to, const uint8_t *from, int64_t from_row, int rows, const lp_weights *weights) { return 0; }

int64_t lp_down_avx2(uint8_t *to, const uint8_t *from, int64_t from_row, int64_t bytes, const lp_weights *weights) {
    return 0;
}

#endif
