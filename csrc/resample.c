/* The order of the floating-point operations decides the weights' last bits, so this needs -ffp-contract=off. */
#include "resample.h"

#include <math.h>
#include <stdlib.h>

static double kernel(int filter, double distance) {
    double d = fabs(distance);
    if (filter == LP_BILINEAR)
        return d < 1 ? 1 - d : 0;
    /* Keys' cubic, with a = -0.5. */
    return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
}

typedef struct {
    double centre;
    int begin, end;
} window;

static window window_of(int result, double scale, double radius, int inputs) {
    double centre = (result + 0.5) * scale;
    int begin = (int)(centre - radius + 0.5), end = (int)(centre + radius + 0.5);
    return (window){centre, begin < 0 ? 0 : begin, end > inputs ? inputs : end};
}

/* One result's weights, which add up to 1. Returns the largest. */
static double share_out(double *shares, int filter, window w, double inverse) {
    double sum = 0, largest = 0;
    for (int i = 0; i < w.end - w.begin; i++)
        sum += shares[i] = kernel(filter, (w.begin + i - w.centre + 0.5) * inverse);
    for (int i = 0; i < w.end - w.begin; i++) {
        shares[i] = sum ? shares[i] / sum : shares[i];
        largest = shares[i] > largest ? shares[i] : largest;
    }
    return largest;
}

static bool is_halfway(double value) { return fabs(fabs(value - (int)value) - 0.5) < 1e-6; }

/* 0 if it is unsure. */
static int bits_like_torch(double *shares, int filter, double scale, double radius, double inverse, int inputs,
                           int outputs) {
    double largest = 0;
    for (int i = 0; i < outputs; i++) {
        double share = share_out(shares, filter, window_of(i, scale, radius, inputs), inverse);
        largest = share > largest ? share : largest;
    }
    for (int bits = 0; bits < LP_WEIGHT_BITS; bits++) {
        double excess = largest * (2 << bits) - (INT16_MAX + 0.5);
        if (excess > -1e-6)
            return excess > 1e-6 ? bits : 0;
    }
    return LP_WEIGHT_BITS;
}

int lp_weigh(lp_weights *weights, int filter, bool like_torch, int inputs, int outputs, int offset, int count) {
    *weights = (lp_weights){.count = count, .begin = offset, .end = offset + count};
    if (inputs == outputs)
        return 0;
    const double scale = (double)inputs / outputs, spread = scale < 1 ? 1 : scale, inverse = 1 / spread;
    const double radius = (filter == LP_BILINEAR ? 1 : 2) * spread;
    const int begin = weights->begin = window_of(offset, scale, radius, inputs).begin;
    const int end = weights->end = window_of(offset + count - 1, scale, radius, inputs).end;
    /* Every result gets as many taps, and an even number if there is room. The extra ones weigh nothing. */
    int taps = 0;
    for (int i = 0; i < count; i++) {
        window w = window_of(offset + i, scale, radius, inputs);
        taps = w.end - w.begin > taps ? w.end - w.begin : taps;
    }
    weights->taps = taps += taps % 2 && taps < end - begin;
    weights->first = malloc(count * sizeof(int));
    weights->low = calloc((size_t)count * taps, 2 * sizeof(int16_t));
    double *shares = malloc((size_t)(2 * radius + 3) * sizeof(double));
    if (!weights->first || !weights->low || !shares) {
        free(shares);
        return -1;
    }
    weights->high = weights->low + (size_t)count * taps;
    const int bits = like_torch ? bits_like_torch(shares, filter, scale, radius, inverse, inputs, outputs) : LP_WEIGHT_BITS;
    bool unsure = !bits;
    for (int i = 0; i < count; i++) {
        window w = window_of(offset + i, scale, radius, inputs);
        int first = w.begin + taps > end ? end - taps : w.begin;
        share_out(shares, filter, w, inverse);
        for (int input = w.begin; input < w.end; input++) {
            double share = shares[input - w.begin] * (1 << bits);
            int weight = (int)(share < 0 ? share - 0.5 : share + 0.5) * (1 << (LP_WEIGHT_BITS - bits));
            unsure |= like_torch && is_halfway(share);
            size_t at = (size_t)i * taps + input - first;
            weights->low[at] = weight & ((1 << LP_LOW_BITS) - 1);
            weights->high[at] = weight >> LP_LOW_BITS;
        }
        weights->first[i] = first - begin;
    }
    free(shares);
    return unsure ? LP_UNSURE : 0;
}

void lp_free_weights(lp_weights *weights) {
    free(weights->first);
    free(weights->low);
    *weights = (lp_weights){0};
}

/* One pixel of the result, from inputs that lie `step` bytes apart. */
static inline void blend(uint8_t *to, const uint8_t *from, int64_t step, const lp_weights *weights, int result) {
    const int half = 1 << (LP_WEIGHT_BITS - 1);
    int sums[4] = {half, half, half, half};
    from += weights->first[result] * step;
    for (size_t at = (size_t)result * weights->taps, tap = 0; tap < (size_t)weights->taps; tap++, at++) {
        int weight = weights->high[at] * (1 << LP_LOW_BITS) + weights->low[at];
        for (int channel = 0; channel < 4; channel++)
            sums[channel] += weight * from[(int64_t)tap * step + channel];
    }
    for (int channel = 0; channel < 4; channel++) {
        int value = sums[channel] >> LP_WEIGHT_BITS;
        to[channel] = value < 0 ? 0 : value > 255 ? 255 : value;
    }
}

static void resize_across(uint8_t *to, const uint8_t *from, int64_t from_row, int rows, const lp_weights *weights,
                          bool vectors) {
    int64_t y = vectors && weights->taps % 2 == 0 ? lp_across_avx2(to, from, from_row, rows, weights) : 0;
    for (; y < rows; y++)
        for (int x = 0; x < weights->count; x++)
            blend(to + (y * weights->count + x) * 4, from + y * from_row, 4, weights, x);
}

static void resize_down(uint8_t *to, const uint8_t *from, int64_t from_row, int columns, const lp_weights *weights,
                        bool vectors) {
    const int64_t bytes = 4 * (int64_t)columns;
    const int64_t done = vectors && weights->taps % 2 == 0 ? lp_down_avx2(to, from, from_row, bytes, weights) : 0;
    for (int y = 0; y < weights->count; y++)
        for (int64_t x = done; x < bytes; x += 4)
            blend(to + y * bytes + x, from + x, from_row, weights, y);
}

int lp_resample(uint8_t *to, const uint8_t *from, int64_t from_row, const lp_weights *across, const lp_weights *down,
                bool down_first, bool vectors) {
    const int columns = across->end - across->begin, rows = down->end - down->begin;
    if (!down->taps) {
        resize_across(to, from, from_row, rows, across, vectors);
        return 0;
    }
    if (!across->taps) {
        resize_down(to, from, from_row, columns, down, vectors);
        return 0;
    }
    uint8_t *between = malloc(4 * (down_first ? (size_t)columns * down->count : (size_t)across->count * rows));
    if (!between)
        return -1;
    if (down_first) {
        resize_down(between, from, from_row, columns, down, vectors);
        resize_across(to, between, 4 * (int64_t)columns, down->count, across, vectors);
    } else {
        resize_across(between, from, from_row, rows, across, vectors);
        resize_down(to, between, 4 * (int64_t)across->count, across->count, down, vectors);
    }
    free(between);
    return 0;
}
