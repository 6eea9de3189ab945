/* A pool of recycled, page-locked buffers. The caller serialises all calls on one pool. */
#ifndef LP_PINNED_H
#define LP_PINNED_H

#include <stddef.h>
#include <stdint.h>

#define LP_SIZE_CLASSES 256

typedef struct lp_buffer {
    struct lp_buffer *next;
    char *data;
    size_t size;
    int size_class;
    int lock_errno; /* why mlock failed, or 0; such a buffer is ordinary memory */
    uint64_t freed_at;
} lp_buffer;

typedef struct {
    lp_buffer *free[LP_SIZE_CLASSES]; /* most recently freed first */
    uint64_t clock;
} lp_buffer_pool;

/* A free buffer of at least `size` bytes, or NULL. */
lp_buffer *lp_buffer_reuse(lp_buffer_pool *pool, size_t size);

/* A new buffer, or NULL with errno set. Touches no pool. */
lp_buffer *lp_buffer_create(size_t size);

void lp_buffer_recycle(lp_buffer_pool *pool, lp_buffer *buffer);
void lp_buffer_destroy(lp_buffer *buffer);

/* Advances the clock and destroys the buffers that have been free for more than `age` ticks. */
void lp_buffer_pool_tick(lp_buffer_pool *pool, uint64_t age);

#endif
