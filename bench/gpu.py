"""Image batches on their way to a GPU, beside torch's loader with pinned memory and `.to(non_blocking=True)`."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch

from bench.report import duration, times
from bench.workloads import WORKLOADS
from loaderpool.torch import DataLoader

ROUNDS = 5


def gpu_seconds(action: Any) -> float:
    action(), torch.cuda.synchronize()
    started = time.perf_counter()
    action(), torch.cuda.synchronize()
    return time.perf_counter() - started


def deliver(loader: Any, step_cycles: int) -> tuple[float, list[float]]:
    """Seconds a batch, and a sum of each batch as the GPU saw it."""
    started, sums = time.perf_counter(), []
    for pixels, _ in loader:
        sums.append(pixels.to("cuda", non_blocking=True).sum())
        torch.cuda._sleep(step_cycles)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / len(sums), torch.stack(sums).tolist()


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    work = WORKLOADS["images"]
    arguments, options = (work.make(Path()), work.batch_size), {"num_workers": "auto", "persistent_workers": True}
    loaders = {"device": DataLoader(*arguments, **options, device="cuda")}
    options.update(num_workers=loaders["device"].num_workers, pin_memory=True)
    loaders |= {
        "pin_memory": DataLoader(*arguments, **options),
        "torch": torch.utils.data.DataLoader(*arguments, **options),
    }
    pinned = next(iter(loaders["torch"]))[0]
    copy = gpu_seconds(lambda: pinned.to("cuda", non_blocking=True))
    as_long_as_a_copy = round(10**7 * copy / gpu_seconds(lambda: torch.cuda._sleep(10**7)))
    print(f"{torch.cuda.get_device_name()}, {options['num_workers']} workers. A copy takes {duration(copy)}.")
    for title, cycles in ("No step", 0), ("A step as long as the copy", as_long_as_a_copy):
        turns = [{name: deliver(loader, cycles) for name, loader in loaders.items()} for _ in range(ROUNDS + 1)][1:]
        if any(sums != turn["torch"][1] for turn in turns for _, sums in turn.values()):
            raise SystemExit("The loaders delivered different data.")
        seconds = {name: statistics.median(turn[name][0] for turn in turns) for name in loaders}
        print(
            title,
            *(f"{name} {duration(each)} ({times(seconds['torch'] / each)})" for name, each in seconds.items()),
            sep=", ",
        )


if __name__ == "__main__":
    main()
