/* Reading rows from all over a table. The time goes into waiting for memory, so the reads are asked for early. */
#ifndef LP_GATHER_H
#define LP_GATHER_H

#include <stdint.h>

#include "copy.h"

/* Writes these rows of `column` one after another, each in C order. The rows must exist and not be empty. */
void lp_gather(char *to, const lp_view *column, const int64_t *rows, int64_t count, int64_t batch_bytes);

/* Replaces each index with the 64-bit entry that it names. */
void lp_look_up(int64_t *indices, int64_t count, const char *table, int64_t stride);

#endif
