/* Keys and the keyed shuffle. Their outputs are a promise to users: never change this arithmetic. */
#ifndef LP_KEYS_H
#define LP_KEYS_H

#include <stdint.h>

/* Up to this size the shuffle is a table. A Feistel network over a few bits is visibly uneven. */
#define LP_TABLE_SIZE 1024
#define LP_ROUNDS 8

typedef struct {
    uint64_t size;
    int bits;
    uint64_t round_keys[LP_ROUNDS];
    uint16_t table[LP_TABLE_SIZE];
} lp_permutation;

/* A new key from a key and a word. For one key, different words give different results. */
uint64_t lp_derive(uint64_t key, uint64_t word);

void lp_permutation_init(lp_permutation *permutation, uint64_t key, uint64_t size);
uint64_t lp_permute(const lp_permutation *permutation, uint64_t place);

#endif
