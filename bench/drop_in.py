"""Times one job on our loader and on torch's, with each number of workers, after checking that all bytes agree."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.jobs import ALL
from bench.speed import fingerprint, settle

_LEAST_SECONDS = 0.25  # a quicker epoch is repeated


def _time(loader: Any) -> float:
    settle()
    started, batches = time.perf_counter(), 0
    while time.perf_counter() - started < _LEAST_SECONDS:
        for _ in loader:
            batches += 1
    return (time.perf_counter() - started) / batches


def measure(name: str, rounds: int) -> dict[str, dict[str, float]]:
    """Seconds a batch, by loader and number of workers."""
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import torch

    from loaderpool.torch import DataLoader

    job = ALL[name]
    results: dict[str, dict[str, float]] = {"loaderpool": {}, "torch": {}}
    with tempfile.TemporaryDirectory() as folder:
        dataset, arguments = job.make(Path(folder))
        for workers in job.workers:
            shared = {"num_workers": workers, "persistent_workers": workers > 0, **arguments}
            loaders = {
                "loaderpool": DataLoader(dataset, job.batch_size, **shared, **job.options),
                "torch": torch.utils.data.DataLoader(dataset, job.batch_size, **shared),
            }
            seen = []
            for loader in loaders.values():  # also the warm-up
                torch.manual_seed(0)
                seen.append([fingerprint(batch) for batch in loader])
            if seen[0] != seen[1]:
                raise SystemExit(f"the loaders delivered different data on {name}")
            turns = [{peer: _time(loader) for peer, loader in loaders.items()} for _ in range(rounds)]
            for peer in loaders:
                results[peer][str(workers)] = statistics.median(turn[peer] for turn in turns)
    return results
