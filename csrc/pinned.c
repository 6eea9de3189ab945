#include "pinned.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define UNIT 4096

/* Four classes to each power of two: at most a fifth of a large buffer is locked in vain. */
static int size_class(size_t size, size_t *rounded) {
    size_t units = size ? (size - 1) / UNIT + 1 : 1;
    int shift = 0;
    for (; units > 8; shift++)
        units = (units + 1) / 2;
    *rounded = (units << shift) * UNIT;
    return shift * 4 + (int)units - 1;
}

lp_buffer *lp_buffer_reuse(lp_buffer_pool *pool, size_t size) {
    lp_buffer **head = &pool->free[size_class(size, &size)];
    lp_buffer *buffer = *head;
    if (buffer)
        *head = buffer->next;
    return buffer;
}

lp_buffer *lp_buffer_create(size_t size) {
    lp_buffer *buffer = calloc(1, sizeof *buffer);
    if (!buffer)
        return NULL;
    buffer->size_class = size_class(size, &buffer->size);
    /* Private, so that a forked child keeps its own copy when we recycle this one. */
    buffer->data = mmap(NULL, buffer->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer->data == MAP_FAILED) {
        int reason = errno;
        free(buffer);
        errno = reason;
        return NULL;
    }
    if (mlock(buffer->data, buffer->size) < 0)
        buffer->lock_errno = errno;
    return buffer;
}

void lp_buffer_recycle(lp_buffer_pool *pool, lp_buffer *buffer) {
    buffer->freed_at = pool->clock;
    buffer->next = pool->free[buffer->size_class];
    pool->free[buffer->size_class] = buffer;
}

void lp_buffer_destroy(lp_buffer *buffer) {
    munmap(buffer->data, buffer->size);
    free(buffer);
}

void lp_buffer_pool_tick(lp_buffer_pool *pool, uint64_t age) {
    pool->clock++;
    for (int i = 0; i < LP_SIZE_CLASSES; i++) {
        lp_buffer **link = &pool->free[i];
        while (*link && pool->clock - (*link)->freed_at <= age)
            link = &(*link)->next;
        while (*link) {
            lp_buffer *old = *link;
            *link = old->next;
            lp_buffer_destroy(old);
        }
    }
}
