"""Processes that share a TCP connection get each other's replies. So a forked worker finds it closed.

In its place is a socket that was never connected. A client that checks sees it as dropped, and reading it is an error,
where an end of file could pass for the end of the data.
"""

import contextlib
import os
import socket
import stat
import sys
from typing import Any

from loaderpool._compat import package_of
from loaderpool._errors import add_note, ignoring
from loaderpool._native.descriptor import family_of_connection
from loaderpool._objects import find

_CLOSED = (
    "A TCP connection that was open when the workers started is closed in this one, since processes that share one get "
    "each other's replies. If that caused this error, connect in worker_init_fn, or at the first sample."
)
_MOST_WRAPPED = 16

_has_closed = False


def connections(opened: list[tuple[int, os.stat_result]]) -> dict[int, int]:
    """The inode of each, by descriptor."""
    return {fd: status.st_ino for fd, status in opened if stat.S_ISSOCK(status.st_mode) and family_of_connection(fd)}


def seen_in(roots: dict[str, Any], among: dict[int, int]) -> set[int]:
    """The inodes of those that the dataset is seen to have. A C library's is seen only if it has a `fileno`."""
    seen = set()
    for each in find(roots, _may_be_connection, everywhere=True).values():
        with ignoring(Exception):
            seen.add(among[each.fileno()])
    return seen


def _may_be_connection(value: Any) -> bool:
    """A spooled file's `fileno` would move it to the disk."""
    is_standard = package_of(type(value).__module__) in sys.stdlib_module_names
    return issubclass(type(value), socket.socket) if is_standard else hasattr(type(value), "fileno")


def shared_with_parent(among: dict[int, int]) -> dict[int, int]:
    """Under forkserver, those that the server opened as it imported the main module."""
    shared = {}
    for fd, inode in among.items():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{os.getppid()}/fd/{fd}").st_ino == inode:
                shared[fd] = inode
    return shared


def close(among: dict[int, int]) -> None:
    global _has_closed
    for fd, inode in among.items():
        with contextlib.suppress(OSError):
            if os.fstat(fd).st_ino == inode:
                with socket.socket(family_of_connection(fd) or socket.AF_INET) as unconnected:
                    os.dup2(unconnected.fileno(), fd, os.get_inheritable(fd))
                _has_closed = True


def explain(error: BaseException) -> None:
    """Clients have classes of their own for such errors, so only the other built-in ones are ruled out."""
    cause: BaseException | None = error
    for _ in range(_MOST_WRAPPED * _has_closed):
        if cause is None:
            return
        if (
            type(cause).__module__ != "builtins"
            or type(cause) in (OSError, EOFError)
            or isinstance(cause, ConnectionError)
        ):
            return add_note(error, _CLOSED)
        cause = cause.__cause__ or cause.__context__
