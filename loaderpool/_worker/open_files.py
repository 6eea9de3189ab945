"""A forked worker shares the offset of each open file with its parent and siblings, and so reads wrong bytes."""

import contextlib
import fcntl
import os
import stat
from typing import NamedTuple

from loaderpool._common import ignoring


class OpenFile(NamedTuple):
    fd: int
    identity: tuple[int, int]
    flags: int
    offset: int


def read_only_files() -> list[OpenFile]:
    """Taken before a fork, since the parent may read on before the child gets to look."""
    files = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with ignoring(OSError):
            if fd > 2 and (flags := fcntl.fcntl(fd, fcntl.F_GETFL)) & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY:
                status = os.fstat(fd)
                if stat.S_ISREG(status.st_mode) and status.st_size:  # those of /proc have no size
                    files.append(OpenFile(fd, (status.st_dev, status.st_ino), flags, os.lseek(fd, 0, os.SEEK_CUR)))
    return files


def take_own_offsets(files: list[OpenFile]) -> None:
    """Opens each again under the same number. One that can't be opened stays shared, as in torch."""
    for file in files:
        with contextlib.suppress(OSError):
            status = os.fstat(file.fd)
            if (status.st_dev, status.st_ino) == file.identity:
                own = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~os.O_NOFOLLOW)
                try:
                    os.lseek(own, file.offset, os.SEEK_SET)
                    os.dup2(own, file.fd, os.get_inheritable(file.fd))
                finally:
                    os.close(own)
