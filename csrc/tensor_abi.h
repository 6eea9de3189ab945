/* The parts of the DLPack 1.x binary interface through which we read a tensor's address and layout,
   so that building needs no torch and reading a tensor needs no Python call. */
#ifndef LP_TENSOR_ABI_H
#define LP_TENSOR_ABI_H

#include <stdint.h>

#define LP_DEVICE_CPU 1
#define LP_DEVICE_PINNED 3
#define LP_TYPE_INT 0
#define LP_TYPE_UINT 1
#define LP_TYPE_COMPLEX 5
#define LP_TYPE_BOOL 6

typedef struct {
    char *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides; /* strides in elements; NULL for C order */
    uint64_t byte_offset;
} lp_tensor;

typedef struct {
    uint32_t major, minor;
    void *older_version, *unused_before[3];
    int (*borrow)(void *object, lp_tensor *out); /* may be NULL */
} lp_tensor_exchange;

#endif
