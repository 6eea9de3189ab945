/* Descriptors, and passing them over Unix sockets. Failures return -1 and set errno. */
#ifndef LP_FDPASS_H
#define LP_FDPASS_H

#include <stdbool.h>
#include <sys/types.h>
#include <sys/uio.h>

/* Moves `fd` away from the low numbers if it can, and returns its number. Never fails. */
int lp_fd_move_high(int fd);

/* Sends what fits, with `fd` attached unless that is -1. Never raises SIGPIPE. */
ssize_t lp_send(int socket, struct iovec *parts, int count, int fd, bool block);

/* Never blocks. Sets `*fd` to the descriptor that came with the bytes, or -1. Fails with EMFILE if
   one was dropped. */
ssize_t lp_receive(int socket, char *into, size_t size, int *fd);

#endif
