"""Lets other threads come to rest before a fork, in every Python that runs under AddressSanitizer.

Unlike glibc's allocator, that of GCC 12's sanitizer isn't locked around a fork. A thread that is ending holds its lock
for a moment, and a child that is forked just then hangs in malloc.
"""

import contextlib
import os
import sys
import threading
import time


def _running_threads() -> int:
    count = 0
    for thread in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
            count += stat.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    return count


def _settle() -> None:
    if collecting := sys.modules.get("loaderpool._pools.collecting"):
        collecting.wait_until_collected()
    for _ in range(100):  # a thread that is at work for good is no reason to wait for ever
        time.sleep(0.002)
        if not _running_threads():
            return


os.register_at_fork(before=_settle)
