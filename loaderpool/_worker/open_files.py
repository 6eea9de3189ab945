"""A forked worker shares the offset of each open file with its parent and siblings, and so reads wrong bytes.

A log needs that, or the writers would overwrite each other. So of the files that can be written, only those get an
offset of their own that are seen to be for reading too.

Those are the ones opened with "a+" or not at their end, and any binary one that the dataset holds. A text file that a
stream holds gets one too unless it is empty, and writes then go to its end. A new worker starts at the parent's offset.
"""

import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from loaderpool._errors import ignoring
from loaderpool._objects import find
from loaderpool._protocol import Role, WorkerSpec

_NOT_ON_DISK = "/memfd:", "/dev/shm/torch_", "/dev/shm/pym-"  # these are only ever mapped


class OpenFile(NamedTuple):
    fd: int
    identity: tuple[int, int]
    flags: int
    offset: int


def identity_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def descriptors() -> Iterator[tuple[int, os.stat_result]]:
    """All but the standard streams, and the copies of those by which programs capture output."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with ignoring(OSError):
            found[fd] = os.fstat(fd)
    standard = {identity_of(status) for fd, status in found.items() if fd in (1, 2)}
    return ((fd, status) for fd, status in found.items() if fd > 2 and identity_of(status) not in standard)


def files_to_read(opened: list[tuple[int, os.stat_result]], spec: WorkerSpec | None) -> list[OpenFile]:
    """Taken before a fork, since the parent may read on before the child gets to look."""
    files, unsure = list[OpenFile](), list[OpenFile]()
    for fd, status in (each for each in opened if stat.S_ISREG(each[1].st_mode)):
        with ignoring(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            mode = flags & (os.O_ACCMODE | os.O_PATH)
            file = OpenFile(fd, identity_of(status), flags, os.lseek(fd, 0, os.SEEK_CUR))
            if mode == os.O_RDONLY and status.st_size:  # those of /proc have no size
                files.append(file)
            elif mode == os.O_RDWR and not os.readlink(f"/proc/self/fd/{fd}").startswith(_NOT_ON_DISK):
                # A log is at its end. A lock belongs to the opening, so another would wait for this process's.
                is_read = flags & os.O_APPEND or file.offset < status.st_size
                (files if is_read and not has_lock(fd) else unsure).append(file)
    if not (unsure and spec):
        return files
    held = find(spec.roots, _is_open_file, everywhere=True).values()
    text = {each.fileno() for each in held if type(each) is io.TextIOWrapper}
    binary = {each.fileno() for each in held} - text
    # A stream may read its text from the start. Should it be a log after all, the workers write at its end.
    if spec.role in (Role.STREAM, Role.FEEDER):
        files += [each._replace(flags=each.flags | os.O_APPEND) for each in unsure if each.fd in text and each.offset]
    return files + [file for file in unsure if file.fd in binary]


def _is_open_file(value: Any) -> bool:
    buffer = value.buffer if type(value) is io.TextIOWrapper else value
    raw = buffer.raw if type(buffer) is io.BufferedRandom else buffer
    return type(raw) is io.FileIO and not raw.closed


def has_lock(fd: int) -> bool:
    with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as file:
        return b"\nlock:" in file.read(4096)


def take_own_offsets(files: list[OpenFile]) -> None:
    """Opens each again under the same number. One that can't be opened stays shared, as in torch."""
    for file in files:
        with contextlib.suppress(OSError):
            if identity_of(os.fstat(file.fd)) == file.identity:
                own = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
                try:
                    os.lseek(own, file.offset, os.SEEK_SET)
                    os.dup2(own, file.fd, os.get_inheritable(file.fd))
                finally:
                    os.close(own)
