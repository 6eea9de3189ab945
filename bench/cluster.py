"""Workers on a cluster of three nodes on this machine, beside Ray Data. `measure` runs it in a network of its own.

One node is the trainer's, and two have the workers. Our loader has a seed. Ray Data does the same work in `map_batches`
with two actors, may deliver out of order, and has the better of `BLOCKS`. The first quarter of an epoch isn't timed, so
neither is the start of the workers. Large batches cost both the same copies in Ray's transport, and the JPEG workload
is mostly the dataset's own decoding. Scaling is timed over a whole epoch, in batches of 32.

The number of workers that a trainer can use is calculated: a worker's time for a batch, divided by the longer of its
time on the wire and the CPU time that receiving it takes. That gives the trainer one core for it, and leaves out the
CPU that Ray's own process on its node needs.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bench.local_ray import ISOLATED, local_cluster
from bench.workloads import WORKLOADS, Sleepy

BATCHES = {"tabular": 1600, "tokens": 1600, "images": 64, "jpeg": 64}  # in an epoch
BLOCKS = 16, 64  # that Ray Data cuts an epoch into
WORKERS = 2
SCALING = 2, 4, 8, 16


def _labelled(batch: Any) -> dict[str, Any]:
    return batch if isinstance(batch, dict) else dict(zip(["data", "label"], batch))


class _MakeBatch:
    """The work of one of our workers, as a stage of Ray Data's."""

    def __init__(self, dataset: Any) -> None:
        import torch

        torch.set_num_threads(1)
        self._dataset, self._collate = dataset, torch.utils.data.default_collate

    def __call__(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        batch = _labelled(self._collate([self._dataset[index] for index in rows["id"].tolist()]))
        return {name: column.numpy() for name, column in batch.items()}


def _ray_data(dataset: Any, batch_size: int, blocks: int) -> Iterable[Any]:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    rows = ray.data.range(len(dataset), override_num_blocks=blocks)
    made = rows.map_batches(
        _MakeBatch,
        fn_constructor_args=(dataset,),
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=WORKERS),
        num_cpus=1,
    )
    return made.iter_torch_batches(batch_size=batch_size, prefetch_batches=2)


def _time_epoch(batches: Iterable[Any], count: int) -> dict[str, float]:
    """For a batch, after the first quarter, since Ray Data starts its actors anew in each epoch."""
    skipped, seen = count // 4, 0
    for seen, batch in enumerate(batches, 1):  # noqa: B007
        if seen == skipped:
            started, cpu = time.perf_counter(), time.process_time()
        if seen == count:
            seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    assert seen == count
    size = sum(column.nbytes for column in _labelled(batch).values())
    return {"seconds": seconds / (count - skipped), "cpu": cpu / (count - skipped), "bytes": size}


def _median(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _compare(name: str, folder: Path, rounds: int) -> dict[str, dict[str, float]]:
    from loaderpool.ray import RayCluster
    from loaderpool.torch import DataLoader

    size, count = WORKLOADS[name].batch_size, BATCHES[name]
    dataset, ours = WORKLOADS[name].dataset(size * count, True, folder), []
    with DataLoader(
        dataset, size, num_workers=WORKERS, seed=0, persistent_workers=True, cluster=RayCluster()
    ) as loader:
        for _ in range(rounds + 1):
            timing, stats = _time_epoch(loader, count), loader.stats()
            ours.append(timing | {"worker": sum(stats.worker_busy) * stats.elapsed_seconds / count})
    theirs = [_time_epoch(_ray_data(dataset, size, blocks), count) for blocks in BLOCKS]
    return {"loaderpool": _median(ours[1:]), "Ray Data": min(theirs, key=lambda timing: timing["seconds"])}


def _samples_a_second(workers: int) -> float:
    from loaderpool import Loader
    from loaderpool.ray import RayCluster

    dataset = Sleepy([0.01] * 32 * 8 * workers, False)
    with Loader(dataset, 32, num_workers=workers, seed=0, persistent_workers=True, cluster=RayCluster()) as loader:
        for _ in range(2):
            started, count = time.perf_counter(), sum(len(labels) for _, labels in loader)
            rate = count / (time.perf_counter() - started)
    return rate


def measure(rounds: int) -> dict[str, Any]:
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [*ISOLATED, "-c", f"from bench.cluster import run; run({folder!r}, {rounds})"]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": str(root)}, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "result").read_text())


def run(folder: str, rounds: int) -> None:
    with local_cluster([max(SCALING) // 2] * 2, store_bytes=2 << 30):
        speeds = {name: _compare(name, Path(folder), rounds) for name in BATCHES}
        scaling = {workers: _samples_a_second(workers) for workers in SCALING}
    Path(folder, "result").write_text(json.dumps({"speeds": speeds, "scaling": scaling}))
