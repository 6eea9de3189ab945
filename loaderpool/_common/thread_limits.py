"""Why a thread couldn't start. Python's error is the same for too many threads and for no room for a stack."""

import re
import resource
import threading
from pathlib import Path

_USUAL_STACK = 8 << 20
_MARGIN = 1 << 20  # for the guard page, and what the attempt itself took


def limits_on_threads() -> str:
    """Names those that may have run out, with their values."""
    space, data, count = (
        resource.getrlimit(which)[0] for which in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_NPROC)
    )
    suspects = []
    if space != resource.RLIM_INFINITY:
        suspects.append(f"`ulimit -v` (RLIMIT_AS) is {space} bytes, and each thread's stack counts toward it")
        if _came_within_a_stack_of(space):
            return suspects[0]
    if data != resource.RLIM_INFINITY:
        suspects.append(f"`ulimit -d` (RLIMIT_DATA) is {data} bytes, and each thread's stack counts toward it")
    most = "unlimited" if count == resource.RLIM_INFINITY else count
    return "; ".join([*suspects, f"`ulimit -u` (RLIMIT_NPROC) is {most}, and a container has its pids.max"])


def _came_within_a_stack_of(space: int) -> bool:
    """By the peak, since the threads that did start may have ended by now."""
    threading.stack_size(chosen := threading.stack_size())  # asking resets it
    stack = chosen or max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK)
    status = Path("/proc/self/status")
    peak = re.search(rb"VmPeak:\s*(\d+)", status.read_bytes()) if status.exists() else None
    return peak is not None and int(peak[1]) * 1024 + stack + _MARGIN > space
