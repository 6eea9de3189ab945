"""Which of this process's memory is shared with files and other processes."""

import bisect
import os
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from loaderpool._errors import ignoring

_OURS = "/memfd:loaderpool"  # a batch's, which is used again once this process has dropped it


class SharedMapping(NamedTuple):
    start: int
    end: int
    writable: bool
    offset: int  # in its file
    inode: int
    path: str


def _is_shared(line: bytes) -> bool:
    """A private map that can't be written, as Arrow makes them, is as good. Those of libraries are no data."""
    return b"-s " in line[:40] or (b" r--p " in line[:40] and b" /" in line and b".so" not in line.rpartition(b"/")[2])


class SharedMappings:
    """As they are when it is first asked."""

    @cached_property
    def _all(self) -> list[SharedMapping]:
        found = []
        with open("/proc/self/maps", "rb") as lines:
            for line in (line for line in lines.read().splitlines() if _is_shared(line)):
                addresses, permissions, offset, _, inode, *path = line.split(maxsplit=5)
                start, end = (int(each, 16) for each in addresses.split(b"-"))
                name = os.fsdecode(b"".join(path))
                found.append(SharedMapping(start, end, b"w" in permissions, int(offset, 16), int(inode), name))
        return found

    @cached_property
    def _descriptors(self) -> dict[tuple[str, int], int]:
        found = {}
        for name in os.listdir("/proc/self/fd"):
            with ignoring(OSError):
                found[os.readlink(f"/proc/self/fd/{name}"), os.fstat(int(name)).st_ino] = int(name)
        return found

    def at(self, address: int) -> SharedMapping | None:
        after = bisect.bisect(self._all, address, key=attrgetter("start"))
        return self._all[after - 1] if after and address < self._all[after - 1].end else None

    def file_of(self, mapping: SharedMapping) -> str | int | None:
        """The path or else the descriptor by which a process that isn't forked can map the same, if there is one."""
        if os.path.isfile(mapping.path):  # that of a deleted file ends with a remark
            return mapping.path
        fd = None if mapping.path.startswith(_OURS) else self._descriptors.get((mapping.path, mapping.inode))
        return fd if fd is not None and os.path.isfile(f"/proc/self/fd/{fd}") else None
