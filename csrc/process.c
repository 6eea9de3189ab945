#include "process.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Missing from the headers of older systems, whose kernels answer ENOSYS. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424
#endif
#ifndef SYS_close_range
#define SYS_close_range 436
#endif

#define KEPT_HEAP (512 << 20)

int lp_pidfd_open(int pid) { return (int)syscall(SYS_pidfd_open, pid, 0); }

int lp_pidfd_signal(int pidfd, int number) { return (int)syscall(SYS_pidfd_send_signal, pidfd, number, NULL, 0); }

int lp_thread_signal(int pid, int thread, int number) { return (int)syscall(SYS_tgkill, pid, thread, number); }

int lp_arm_lifeline(int read_end, int pid) {
    if (fcntl(read_end, F_SETOWN, pid) < 0 || fcntl(read_end, F_SETSIG, SIGKILL) < 0)
        return -1;
    return fcntl(read_end, F_SETFL, O_ASYNC);
}

int lp_close_all_but(int fd) {
    if (syscall(SYS_close_range, 0, fd - 1, 0) < 0)
        return -1;
    return (int)syscall(SYS_close_range, fd + 1, ~0U, 0);
}

void lp_keep_heap(void) {
#ifdef __GLIBC__
    /* M_MMAP_THRESHOLD stops at 32 MiB, which is less than a batch of images. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, KEPT_HEAP);
#endif
}

void lp_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
