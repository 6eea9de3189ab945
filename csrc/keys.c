#include "keys.h"

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)

/* A bijection on 64 bits, with the shifts and multipliers of SplitMix64. */
static inline uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

uint64_t lp_derive(uint64_t key, uint64_t word) { return scramble(scramble(key + GOLDEN) + word * GOLDEN); }

void lp_permutation_init(lp_permutation *permutation, uint64_t key, uint64_t size) {
    permutation->size = size;
    if (size <= LP_TABLE_SIZE) {
        /* Fisher-Yates, inside out. The bias of the remainder is below 2^-54. */
        for (uint64_t i = 0; i < size; i++) {
            uint64_t j = lp_derive(key, i) % (i + 1);
            permutation->table[i] = (uint16_t)i;
            permutation->table[i] = permutation->table[j];
            permutation->table[j] = (uint16_t)i;
        }
        return;
    }
    permutation->bits = 64 - __builtin_clzll(size - 1);
    for (int round = 0; round < LP_ROUNDS; round++)
        permutation->round_keys[round] = lp_derive(key, (uint64_t)round);
}

static uint64_t feistel(const lp_permutation *permutation, uint64_t x) {
    int low_bits = permutation->bits / 2;
    uint64_t low_mask = (UINT64_C(1) << low_bits) - 1;
    uint64_t high_mask = (UINT64_C(1) << (permutation->bits - low_bits)) - 1;
    uint64_t low = x & low_mask, high = x >> low_bits;
    /* Sums, not exclusive-ors, which could only ever give even permutations. */
    for (int round = 0; round < LP_ROUNDS; round += 2) {
        high = (high + scramble(permutation->round_keys[round] + low * GOLDEN)) & high_mask;
        low = (low + scramble(permutation->round_keys[round + 1] + high * GOLDEN)) & low_mask;
    }
    return high << low_bits | low;
}

uint64_t lp_permute(const lp_permutation *permutation, uint64_t place) {
    if (permutation->size <= LP_TABLE_SIZE)
        return permutation->table[place];
    /* Following the cycle back into range takes fewer than two steps on average. */
    do
        place = feistel(permutation, place);
    while (place >= permutation->size);
    return place;
}
