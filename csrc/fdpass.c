#include "fdpass.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* Code that closes a file twice hits the lowest free numbers, since open() hands those out. */
#define HIGH_FD 200

typedef union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
} one_fd;

int lp_fd_move_high(int fd) {
    struct rlimit limit;
    int floor = HIGH_FD;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur / 2 < HIGH_FD)
        floor = (int)(limit.rlim_cur / 2);
    int high = fd < floor ? fcntl(fd, F_DUPFD_CLOEXEC, floor) : -1;
    if (high < 0) {
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        return fd;
    }
    close(fd);
    return high;
}

ssize_t lp_send(int socket, struct iovec *parts, int count, int fd, bool block) {
    one_fd control;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)count};
    if (fd >= 0) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return sendmsg(socket, &message, MSG_NOSIGNAL | (block ? 0 : MSG_DONTWAIT));
}

ssize_t lp_receive(int socket, char *into, size_t size, int *fd) {
    /* Room for one is enough: a stream read ends at the first message that carries descriptors. */
    one_fd control;
    struct iovec part = {into, size};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = CMSG_LEN(sizeof *fd)};
    *fd = -1;
    ssize_t got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (got < 0)
        return -1;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(header), sizeof *fd);
    if (message.msg_flags & MSG_CTRUNC) {
        if (*fd >= 0)
            close(*fd);
        *fd = -1;
        errno = EMFILE;
        return -1;
    }
    return got;
}
