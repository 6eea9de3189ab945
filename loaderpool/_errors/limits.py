"""Naming the system's limit behind an error."""

import errno
import re
import resource
import threading
from pathlib import Path

from .reports import add_note

_USUAL_STACK = 8 << 20
_MARGIN = 1 << 20  # for the guard page, and what the attempt itself took


def explain_limit(error: BaseException) -> None:
    """Adds the name and value of the limit behind an error, if there is one."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else error.errno if isinstance(error, OSError) else None
    if number in (errno.EMFILE, errno.ETOOMANYREFS):
        note = (
            f"The process ran out of file descriptors: `ulimit -n` (RLIMIT_NOFILE) is "
            f"{_limit(resource.RLIMIT_NOFILE)}. Raise it, or use fewer workers."
        )
    elif number == errno.EFBIG:
        note = f"`ulimit -f` (RLIMIT_FSIZE) is {_limit(resource.RLIMIT_FSIZE)} bytes, and limits shared memory too."
    elif number == errno.ENOMEM:
        note = (
            f"The process ran out of memory or of mappings: `ulimit -v` (RLIMIT_AS) is {_limit(resource.RLIMIT_AS)}; "
            "see also vm.overcommit_memory and vm.max_map_count. Use smaller batches or fewer workers."
        )
    elif number == errno.EAGAIN or (type(error) is RuntimeError and str(error) == "can't start new thread"):
        if any("`ulimit" in str(note) for note in getattr(error, "__notes__", ())):  # from the process that failed
            return
        note = (
            f"If a process or thread couldn't start: {_limits_on_threads()}. Raise it, or use fewer workers or threads."
        )
    else:
        return
    add_note(error, note)


def is_closed_descriptor(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EBADF, errno.ENOTSOCK)


def _limit(which: int) -> str:
    soft = resource.getrlimit(which)[0]
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)


def _limits_on_threads() -> str:
    """Those that may have run out. Python's error is the same for too many threads and for no room for a stack."""
    space, data = (resource.getrlimit(which)[0] for which in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    suspects = []
    if space != resource.RLIM_INFINITY:
        suspects.append(f"`ulimit -v` (RLIMIT_AS) is {space} bytes, and each thread's stack counts toward it")
        if _came_within_a_stack_of(space):
            return suspects[0]
    if data != resource.RLIM_INFINITY:
        suspects.append(f"`ulimit -d` (RLIMIT_DATA) is {data} bytes, and each thread's stack counts toward it")
    most = _limit(resource.RLIMIT_NPROC)
    return "; ".join([*suspects, f"`ulimit -u` (RLIMIT_NPROC) is {most}, and a container has its pids.max"])


def _came_within_a_stack_of(space: int) -> bool:
    """By the peak, since the threads that did start may have ended by now."""
    threading.stack_size(chosen := threading.stack_size())  # asking resets it
    stack = chosen or max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK)
    status = Path("/proc/self/status")
    peak = re.search(rb"VmPeak:\s*(\d+)", status.read_bytes()) if status.exists() else None
    return peak is not None and int(peak[1]) * 1024 + stack + _MARGIN > space
