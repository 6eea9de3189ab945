/* A worker's signal handlers, and holding back signals in the main process. */
#ifndef LP_SIGNALS_H
#define LP_SIGNALS_H

#include <stdint.h>

#include "board.h"

/* Bit n - 1 is set if this process catches or ignores signal n. */
uint64_t lp_survived_signals(void);

/* SIGTERM must have a Python handler at this point: it becomes the gentle way to stop the worker.
   `survived` is the main process's lp_survived_signals(). Returns -1 with errno set on failure. */
int lp_install_worker_handlers(lp_board *board, int main_pid, uint64_t survived);

/* Gives the calling thread a stack on which handlers can run after its own has overflowed. */
int lp_add_signal_stack(void);

/* Between these two, signal n is remembered if bit n - 1 is set, and sent again by its last release. Calls may
   nest, and the caller serialises them. A signal mask wouldn't do, since any other thread takes the signal. */
void lp_hold_signals(uint64_t mask);
void lp_release_signals(uint64_t mask);

/* Whether it is waiting for the release. */
int lp_signal_is_pending(int number);

#endif
