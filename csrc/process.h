/* Watching a process, tying it to another, and its allocator. Failures return -1 and set errno. */
#ifndef LP_PROCESS_H
#define LP_PROCESS_H

int lp_pidfd_open(int pid);
int lp_pidfd_signal(int pidfd, int number);
int lp_thread_signal(int pid, int thread, int number);

/* Has the kernel send SIGKILL to `pid` when the write end of this pipe closes. PR_SET_PDEATHSIG
   would fire when the starting *thread* ends, and would watch the wrong parent under forkserver. */
int lp_arm_lifeline(int read_end, int pid);

/* Closes every descriptor but one, which must be above 0. */
int lp_close_all_but(int fd);

/* Tells glibc's malloc to keep large freed blocks, so that each batch doesn't fault in new pages. */
void lp_keep_heap(void);
void lp_trim_heap(void);

#endif
