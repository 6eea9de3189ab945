"""`num_workers="auto"`: how many CPUs are this process's to use.

They are divided among the machine's ranks, unless `srun --cpus-per-task` has done so.
"""

import math
import os
import re
from pathlib import Path

from loaderpool._errors import ignoring

from .launchers import LAUNCHERS, SRUN


def usable_cpus(root: Path = Path("/")) -> float:
    """By its affinity, and the quota of its cgroup and of those above it."""
    cpus: float = len(os.sched_getaffinity(0))
    with ignoring(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for group in Path(path), *Path(path).parents:
                folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                with ignoring(OSError, ValueError):  # which "max" raises
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    cpus = min(cpus, quota / period) if quota > 0 else cpus
    return cpus


def _count(variable: str) -> int:
    return int(found[0]) if (found := re.match(r"\d+", os.environ.get(variable, ""))) else 0


def automatic_workers() -> int:
    """This rank's share of them, less one for the loop."""
    ranks = next((each.local_ranks for each in LAUNCHERS if _count(each.local_ranks)), "")
    cpus = usable_cpus()
    if ranks == SRUN.local_ranks and (own := _count("SLURM_CPUS_PER_TASK")):  # srun has shared them out already
        return max(1, math.floor(min(cpus, own)) - 1)
    return max(1, math.floor(cpus / (_count(ranks) or 1)) - 1)
