/* Memory files and their mappings. Failures return -1 or NULL and set errno. */
#ifndef LP_SLAB_H
#define LP_SLAB_H

#include <stddef.h>
#include <stdint.h>

/* A slab starts with one cache line that holds its state. Only the worker moves a slab out of FREE,
   and only the main process moves a slab that was sent to it out of BUSY, so neither needs a lock. */
#define LP_SLAB_HEADER 64
enum { LP_SLAB_FREE, LP_SLAB_BUSY, LP_SLAB_GONE };

static inline int lp_slab_state(const char *base) {
    return __atomic_load_n((const int *)base, __ATOMIC_ACQUIRE);
}

static inline void lp_slab_set_state(char *base, int state) {
    __atomic_store_n((int *)base, state, __ATOMIC_RELEASE);
}

int lp_memfd(const char *name);

/* Fixes the file's size, so that no mapping of it can come to point past its end. */
void lp_seal_size(int fd);

char *lp_map(int fd, size_t size);

/* Fills the page tables in one call, where the kernel can. */
void lp_prefault(char *base, size_t size);

/* How often this process or its ancestors have forked, and its pid without a system call. */
void lp_count_forks(void);
uint64_t lp_forks(void);
int lp_pid(void);

#endif
