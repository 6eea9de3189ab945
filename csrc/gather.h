/* Reading rows from all over a table. The time goes into waiting for memory, so the reads are asked for early. */
#ifndef LP_GATHER_H
#define LP_GATHER_H

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"

/* Writes these rows of `column` one after another, each in C order. The rows must exist and not be empty. */
void lp_gather(char *to, const lp_view *column, const int64_t *rows, int64_t count, int64_t batch_bytes);

/* The same, with a cast between two of convert.h's types. `to_row` is the size of a row there. False if the cast fails,
   or memory runs out. */
bool lp_gather_as(char *to, int to_type, int64_t to_row, const lp_view *column, int from_type, const int64_t *rows,
                  int64_t count);

/* Replaces each index with the 64-bit entry that it names. */
void lp_look_up(int64_t *indices, int64_t count, const char *table, int64_t stride);

#endif
