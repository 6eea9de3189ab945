/* The memory that one worker shares with the main process. It says what the worker is doing, and
   outlives it, so that even SIGKILL can be traced to a sample. */
#ifndef LP_BOARD_H
#define LP_BOARD_H

#include <stdint.h>

#define LP_MAX_THREADS 256

/* The same numbers as Phase in loaderpool/_protocol/phases.py. */
enum { LP_STARTING, LP_INIT, LP_IDLE, LP_FETCH, LP_COLLATE, LP_PICKLE, LP_LEAVING };

typedef struct {
    volatile int64_t thread;
    volatile int64_t offset; /* of the sample within its batch, or -1 */
} lp_slot;

typedef struct {
    /* Written by the main process. */
    volatile int64_t stop;
    volatile int64_t oldest_wanted; /* tasks of an earlier generation may be abandoned */
    /* Written by the worker. */
    volatile int64_t phase;
    volatile int64_t generation;
    volatile int64_t task;
    volatile int64_t steps;    /* grows with each task, and each batch that a resume reads again */
    volatile int64_t reporter; /* the thread that writes stacks on request */
    volatile int64_t signal;
    volatile int64_t crashed_thread;
    volatile int64_t lost_socket;
    volatile int64_t finished; /* nothing is left of it but memory for the kernel to free */
    lp_slot slots[LP_MAX_THREADS + 1]; /* the worker's own thread, then its fetching threads */
} lp_board;

#endif
