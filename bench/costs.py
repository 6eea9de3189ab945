"""Peak memory, the wait at an epoch's start, and how the cost of a batch grows."""

import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.peers import PEERS
from bench.speed import time_epoch
from bench.workloads import WORKLOADS, Sleepy


def _memory_in_use() -> int:
    """The whole machine's, in KiB: a batch on its way through torch's queue is mapped by no process."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("AnonPages", "Shmem", "PageTables"))


def _run_epochs(name: str, peer: str, step_seconds: float, ready: Any) -> None:
    multiprocessing.set_start_method("fork", force=True)
    with ExitStack() as stack:
        epoch = PEERS[peer](WORKLOADS[name], Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        ready.set()
        for _ in epoch():
            time.sleep(step_seconds)


def peak_memory(name: str, peer: str, step_seconds: float) -> float:
    """MiB for a whole process tree, its dataset included. Nothing else may run meanwhile."""
    context, peaks = multiprocessing.get_context("spawn"), []
    for _ in range(3):
        ready = context.Event()
        process = context.Process(target=_run_epochs, args=(name, peer, step_seconds, ready))
        before = peak = _memory_in_use()
        process.start()
        while process.is_alive():
            peak = max(peak, _memory_in_use()) if ready.is_set() else peak
            time.sleep(0.002)
        if process.exitcode:
            raise SystemExit(f"{peer} failed on {name}")
        peaks.append((peak - before) / 1024)
    return statistics.median(peaks)


def first_wait(epochs: int) -> dict[str, float]:
    """Seconds from `iter()` to an epoch's first batch, where a batch takes 32 ms to make and a step 40 ms."""
    from torch.utils.data import DataLoader as Theirs

    from loaderpool.torch import DataLoader

    dataset, shared = Sleepy([0.001] * 256, True), {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    loaders = {
        "torch": Theirs(dataset, 32, **shared),
        "loaderpool": DataLoader(dataset, 32, seed=0, **shared),
        "loaderpool, `overlap_epochs=True`": DataLoader(dataset, 32, seed=0, overlap_epochs=True, **shared),
    }

    def wait(loader: Any) -> float:
        started, waits = time.perf_counter(), []
        for _ in loader:
            waits.append(time.perf_counter() - started)
            time.sleep(0.04)
        return waits[0]

    return {
        label: statistics.median([wait(loader) for _ in range(epochs + 1)][1:]) for label, loader in loaders.items()
    }


def scaling(name: str, rounds: int) -> dict[str, dict[str, tuple[float, float]]]:
    """Seconds a batch, on the clock and in the training process, for ours and torch."""
    base = replace(WORKLOADS[name], batches=256)
    variants = {f"{count} workers": replace(base, workers=count) for count in (2, 8, 64)}
    variants["10x batch size"] = replace(base, batch_size=10 * base.batch_size)
    variants["10x dataset"] = replace(base, batches=10 * base.batches)
    results = {}
    for label, work in variants.items():
        with ExitStack() as stack:
            epochs = {peer: PEERS[peer](work, Path(), stack) for peer in ("loaderpool", "torch")}
            turns = [{peer: time_epoch(epoch, work) for peer, epoch in epochs.items()} for _ in range(rounds + 1)][1:]
            results[label] = {p: tuple(map(statistics.median, zip(*(turn[p] for turn in turns)))) for p in epochs}
            del epochs
    return results
