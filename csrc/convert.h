/* Casts on which Python, NumPy and torch all agree, whether they convert one number or many. */
#ifndef LP_CONVERT_H
#define LP_CONVERT_H

#include <stdbool.h>
#include <stdint.h>

/* For NumPy's kind ('b', 'i', 'u' or 'f') and a size in bytes. -1 for float16, uint64 and all else: routes to or from
   those round in different ways. */
int lp_number_type(char kind, int64_t size);

/* False if a value is out of range, where a library would wrap it, warn or raise, or is an integer that a double
   can't hold. Both sides are aligned. */
bool lp_convert(void *to, int to_type, const void *from, int from_type, int64_t count);

#endif
