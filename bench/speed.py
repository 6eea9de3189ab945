"""Times one workload on every peer, turn about, after checking that they all deliver the same data.

For JPEG that is the same labels and shapes. With tiny batches most of the time is the loop's own, and
`next(iter(loader))` is mostly the two forks. Our writes bypass the CPU's cache, so on images we may beat the limit.
"""

import itertools
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bench.peers import PEERS, Endless, Epoch
from bench.workloads import WORKLOADS, Workload

# Once a peer other than ours and torch has had this long, it is not timed again.
SLOW_SECONDS = 2


def _leaves(batch: Any) -> Iterator[np.ndarray]:
    batch = batch.to_dict() if hasattr(batch, "to_dict") else batch  # a graph
    if isinstance(batch, Mapping):
        batch = [batch[name] for name in sorted(batch)]
    if isinstance(batch, list | tuple):
        for part in batch:
            yield from _leaves(part)
    else:
        yield np.asarray(batch.detach() if hasattr(batch, "detach") else batch)


def fingerprint(batch: Any, random: bool = False) -> list[Any]:
    return [
        (leaf.shape, leaf.dtype, None if random and leaf.ndim > 1 else zlib.crc32(np.ascontiguousarray(leaf)))
        for leaf in _leaves(batch)
    ]


def _busy_ticks() -> int:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return user + nice + system


def settle() -> None:
    """Waits until the peer before has stopped working ahead, or it would take the cores from the next."""
    for _ in range(100):
        before = _busy_ticks()
        time.sleep(0.1)
        if _busy_ticks() - before <= 2:
            return
    print("warning: the machine is not idle", file=sys.stderr)


def time_epoch(epoch: Epoch, work: Workload) -> tuple[float, float]:
    """Seconds a batch: on the clock, and of the training process's own CPU."""
    settle()
    if isinstance(epoch, Endless):
        epoch.run_up()
    started, cpu = time.perf_counter(), time.process_time()
    if work.first_only:
        next(iter(epoch()))
    else:
        for _ in epoch():
            pass
    count = 1 if work.first_only else work.batches
    return (time.perf_counter() - started) / count, (time.process_time() - cpu) / count


def measure(name: str, rounds: int, only: list[str] | None) -> dict[str, dict[str, Any]]:
    work = WORKLOADS[name]
    peers = only or (["loaderpool", "torch"] if name.endswith("-keyed") else list(PEERS))
    peers = [peer for peer in peers if not (peer == "limit" and work.first_only)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        epochs, expected, times = {}, None, {peer: [] for peer in peers}
        for peer in peers:
            epochs[peer] = PEERS[peer](work, folder, stack)
            batches = itertools.islice(epochs[peer](), 1 if work.first_only else None)
            seen = [peer == "limit" or fingerprint(batch, work.random) for batch in batches]  # also the warm-up
            del batches
            expected = expected or seen
            if peer != "limit" and (seen != expected or len(seen) not in (1, work.batches)):
                raise SystemExit(f"{peer} delivered other data than {peers[0]} on {name}")
        for _ in range(rounds * (3 if work.first_only else 1)):
            for peer, epoch in epochs.items():
                spent = sum(wall for wall, _ in times[peer]) * (1 if work.first_only else work.batches)
                if peer in ("loaderpool", "torch") or spent < SLOW_SECONDS:
                    times[peer].append(time_epoch(epoch, work))
    return {
        peer: {
            "seconds": statistics.median(wall for wall, _ in pairs),
            "cpu": statistics.median(cpu for _, cpu in pairs),
            "all": [wall for wall, _ in pairs],
        }
        for peer, pairs in times.items()
    }
