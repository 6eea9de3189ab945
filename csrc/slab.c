#include "slab.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's values, spelled out because older C libraries have neither these nor the wrapper. */
#define MEMFD_CLOEXEC 1U
#define MEMFD_ALLOW_SEALING 2U
#define ADD_SEALS 1033
#define SEAL_SEAL_SHRINK_GROW 7
#define POPULATE_READ 22

static uint64_t forks;
static int pid;

int lp_memfd(const char *name) {
    long fd = syscall(SYS_memfd_create, name, MEMFD_CLOEXEC | MEMFD_ALLOW_SEALING);
    if (fd < 0 && errno == EINVAL) /* CentOS 7.2 has no seals */
        fd = syscall(SYS_memfd_create, name, MEMFD_CLOEXEC);
    return (int)fd;
}

void lp_seal_size(int fd) { fcntl(fd, ADD_SEALS, SEAL_SEAL_SHRINK_GROW); }

char *lp_map(int fd, size_t size) {
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return base == MAP_FAILED ? NULL : base;
}

/* A read fault on shared memory maps its neighbours too, and maps them writable. */
void lp_prefault(char *base, size_t size) { madvise(base, size, POPULATE_READ); }

static void before_fork(void) { __atomic_add_fetch(&forks, 1, __ATOMIC_SEQ_CST); }

static void in_child(void) { pid = getpid(); }

void lp_count_forks(void) {
    pid = getpid();
    pthread_atfork(before_fork, NULL, in_child);
}

uint64_t lp_forks(void) { return __atomic_load_n(&forks, __ATOMIC_SEQ_CST); }

int lp_pid(void) { return pid; }
