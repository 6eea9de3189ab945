"""Looking at the cluster's processes from outside."""

import contextlib
import os
from pathlib import Path

import ray
from support import processes

CPUS = 4


def workers():
    """The processes in this network that are our actors, or hold a worker's board."""
    found, ours = [], os.readlink("/proc/self/ns/net")
    for pid in [process.pid for process in processes() if process.state != "Z" and process.pid != os.getpid()]:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") == ours and (
                b"ray::LoaderpoolWorker" in Path(f"/proc/{pid}/cmdline").read_bytes()
                or "memfd:loaderpool" in Path(f"/proc/{pid}/maps").read_text()
            ):
                found.append(pid)
    return found


def stored_bytes():
    """In the stores of all nodes."""
    name = "object_store_memory"
    return ray.cluster_resources()[name] - ray.available_resources()[name]
