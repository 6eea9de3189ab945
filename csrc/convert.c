#pragma GCC optimize("tree-vectorize")
#include "convert.h"

#include <float.h>

#define EXACT 9007199254740991.0 /* 2^53 - 1 */

enum { BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, FLOAT, DOUBLE, TYPES };

static const struct {
    char kind;
    int size;
    double least, most; /* of the values that may be cast to it */
} types[TYPES] = {
    {'b', 1, 0, 1},
    {'i', 1, INT8_MIN, INT8_MAX},
    {'u', 1, 0, UINT8_MAX},
    {'i', 2, INT16_MIN, INT16_MAX},
    {'u', 2, 0, UINT16_MAX},
    {'i', 4, INT32_MIN, INT32_MAX},
    {'u', 4, 0, UINT32_MAX},
    {'i', 8, -EXACT, EXACT},
    {'f', 4, -EXACT, EXACT},
    {'f', 8, -EXACT, EXACT},
};

int lp_number_type(char kind, int64_t size) {
    for (int type = 0; type < TYPES; type++)
        if (types[type].kind == kind && types[type].size == size)
            return type;
    return -1;
}

#define FOR_EACH_SOURCE(DO)                                                                                            \
    case BOOL: DO(uint8_t) case INT8: DO(int8_t) case UINT8: DO(uint8_t) case INT16: DO(int16_t)                       \
    case UINT16: DO(uint16_t) case INT32: DO(int32_t) case UINT32: DO(uint32_t) case INT64: DO(int64_t)                \
    case FLOAT: DO(float) case DOUBLE: DO(double)

static bool fits(int to_type, const void *from, int from_type, int64_t count) {
    double least = types[to_type].least, most = types[to_type].most;
    int outside = 0;
    if (from_type >= FLOAT && to_type >= FLOAT) {
        if (from_type == DOUBLE && to_type == FLOAT)
            for (int64_t i = 0; i < count; i++)
                outside |= __builtin_fabs(((const double *)from)[i]) > FLT_MAX;
        return !outside;
    }
    if (from_type >= FLOAT && to_type == BOOL)
        return false;
    if (from_type == BOOL) /* a view may have put other bytes there */
        least = 0, most = 1;
    else if (from_type < INT64 && least <= types[from_type].least && types[from_type].most <= most)
        return true;
#define CHECK(Type)                                                                                                    \
    for (int64_t i = 0; i < count; i++)                                                                                \
        outside |= !((((const Type *)from)[i] >= least) & (((const Type *)from)[i] <= most));                          \
    break;
    switch (from_type) { FOR_EACH_SOURCE(CHECK) }
    return !outside;
}

#define CAST(Type)                                                                                                     \
    for (int64_t i = 0; i < count; i++)                                                                                \
        to[i] = ((const Type *)from)[i];                                                                               \
    break;
#define TO(Type)                                                                                                       \
    static void to_##Type(Type *restrict to, const void *restrict from, int from_type, int64_t count) {                \
        switch (from_type) { FOR_EACH_SOURCE(CAST) }                                                                   \
    }
TO(int8_t) TO(uint8_t) TO(int16_t) TO(uint16_t) TO(int32_t) TO(uint32_t) TO(int64_t) TO(float) TO(double)

bool lp_convert(void *to, int to_type, const void *from, int from_type, int64_t count) {
    if (!fits(to_type, from, from_type, count))
        return false;
    switch (to_type) {
    case INT8: to_int8_t(to, from, from_type, count); break;
    case BOOL:
    case UINT8: to_uint8_t(to, from, from_type, count); break;
    case INT16: to_int16_t(to, from, from_type, count); break;
    case UINT16: to_uint16_t(to, from, from_type, count); break;
    case INT32: to_int32_t(to, from, from_type, count); break;
    case UINT32: to_uint32_t(to, from, from_type, count); break;
    case INT64: to_int64_t(to, from, from_type, count); break;
    case FLOAT: to_float(to, from, from_type, count); break;
    default: to_double(to, from, from_type, count);
    }
    return true;
}
