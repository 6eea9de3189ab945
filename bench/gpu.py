"""Image batches delivered to the GPU through pinned memory, beside torch's loader. The target is 2x."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch

from bench.report import duration, times
from bench.workloads import WORKLOADS
from loaderpool.torch import DataLoader

ROUNDS = 5


def deliver(loader: Any) -> tuple[float, list[float]]:
    """Seconds a batch, and a sum of each batch as the GPU saw it."""
    started = time.perf_counter()
    sums = [pixels.to("cuda", non_blocking=True).sum() for pixels, _ in loader]
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / len(sums), torch.stack(sums).tolist()


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    work = WORKLOADS["images"]
    options = {"num_workers": work.workers, "persistent_workers": True, "pin_memory": True}
    loaders = [
        kind(work.make(Path()), work.batch_size, **options) for kind in (DataLoader, torch.utils.data.DataLoader)
    ]
    turns = [[deliver(loader) for loader in loaders] for _ in range(ROUNDS + 1)][1:]
    if any(ours[1] != theirs[1] for ours, theirs in turns):
        raise SystemExit("The loaders delivered different data.")
    ours, theirs = (statistics.median(seconds for seconds, _ in results) for results in zip(*turns))
    print(
        torch.cuda.get_device_name(), times(theirs / ours), f"(loaderpool {duration(ours)}, torch {duration(theirs)})"
    )


if __name__ == "__main__":
    main()
