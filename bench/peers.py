"""Each loader, set up as its own documentation advises. A peer is a function that starts one epoch."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bench.workloads import InMemory, Workload

Epoch = Callable[[], Iterable[Any]]


class Endless:
    """Epochs cut from one iterator, which goes on prefetching between them. So they pay no start."""

    def __init__(self, iterator: Iterator[Any], work: Workload) -> None:
        self._iterator, self._work = iterator, work

    def run_up(self) -> None:
        """Takes the batches that were made while others were being timed."""
        for _ in itertools.islice(self._iterator, 10 * self._work.workers):
            pass

    def __call__(self) -> Iterator[Any]:
        return itertools.islice(self._iterator, self._work.batches)


def _options(work: Workload) -> dict[str, Any]:
    return {"collate_fn": work.collate_fn, "num_workers": work.workers, "persistent_workers": work.persistent}


def ours(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    from loaderpool import Loader
    from loaderpool.torch import DataLoader

    kind = DataLoader if work.tensors else Loader
    return stack.enter_context(kind(work.make(folder), work.batch_size, **_options(work), **work.options)).__iter__


def torch_workers(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    from torch.utils.data import DataLoader

    return DataLoader(work.make(folder), work.batch_size, **_options(work)).__iter__


def torch_alone(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    from torch.utils.data import DataLoader

    return DataLoader(work.make(folder), work.batch_size, collate_fn=work.collate_fn).__iter__


def torchdata(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(work.make(folder), work.batch_size, **_options(work)).__iter__


def _threads(work: Workload) -> int:
    return work.options.get("threads_per_worker", 1)


def _one_torch_thread(index: int, count: int) -> None:
    import torch

    torch.set_num_threads(1)


def grain(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    """Grain shares only NumPy arrays through memory, so it always gets those. Its workers persist by `repeat`."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = work.make(folder, tensors=False)
    threads = _threads(work) if _threads(work) > 1 else 0  # it advises none for data in memory

    def sample(place: int) -> Any:
        """Its workers take samples in turn, so this order gives each batch the same samples as ours."""
        turn, worker = divmod(place, work.workers)
        number, offset = divmod(turn, work.batch_size)
        return source[(number * work.workers + worker) * work.batch_size + offset]

    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    epochs = None if work.persistent else 1
    if threads:
        samples = grain.MapDataset.range(len(source)).map(sample).repeat(epochs)
        batches = samples.to_iter_dataset(reading).batch(work.batch_size)
    else:
        samples = grain.MapDataset.source(source).repeat(epochs)
        batches = samples.batch(work.batch_size, batch_fn=work.collate_fn).to_iter_dataset(reading)
    options = grain.MultiprocessingOptions(num_workers=work.workers, per_worker_buffer_size=2)
    dataset = batches.mp_prefetch(options, worker_init_fn=_one_torch_thread if work.random else None)

    def fresh() -> Iterator[Any]:
        iterator = iter(dataset)
        try:
            yield from itertools.islice(iterator, work.batches)
        finally:
            iterator.close()

    if not work.persistent:
        return fresh
    iterator = iter(dataset)
    stack.callback(iterator.close)
    return Endless(iterator, work)


def _collate_numpy(samples: list[Any]) -> Any:
    if isinstance(samples[0], dict):
        return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}
    return [np.array(column) for column in zip(*samples)]


def spdl(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    """As many threads as we have fetching. Quick samples go a batch to a task, since each task has a cost."""
    from spdl.pipeline import PipelineBuilder
    from torch.utils.data import default_collate

    dataset, threads = work.make(folder), work.workers * _threads(work)
    collate = work.collate_fn or (default_collate if work.tensors else _collate_numpy)

    def load(start: int) -> Any:
        return collate([dataset[index] for index in range(start, start + work.batch_size)])

    def epoch() -> Iterator[Any]:
        builder = PipelineBuilder()
        if work.sleeps:
            builder.add_source(range(len(dataset))).pipe(dataset.__getitem__, concurrency=threads, output_order="input")
            builder.aggregate(work.batch_size).pipe(collate)
        else:
            builder.add_source(range(0, len(dataset), work.batch_size))
            builder.pipe(load, concurrency=threads, output_order="input")
        pipeline = builder.add_sink(2 * work.workers).build(num_threads=threads + work.sleeps)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


_share: Callable[[int], None]


def _run_share(number: int) -> None:
    _share(number)


def limit(work: Workload, folder: Path, stack: ExitStack) -> Epoch:
    """No loader at all: samples in memory are copied to a warm buffer by NumPy, and others are just made."""
    global _share
    import torch

    dataset, cores = work.make(folder), len(os.sched_getaffinity(0))
    if work.sleeps:
        threads = stack.enter_context(ThreadPoolExecutor(work.workers * _threads(work)))
        return lambda: threads.map(dataset.__getitem__, range(len(dataset)))
    if isinstance(dataset, InMemory):
        samples = work.make(folder, tensors=False).samples
        leaves = [[np.ravel(a) for a in (s.values() if isinstance(s, dict) else s[:1])] for s in samples]
        width = max(leaf.size for sample in leaves for leaf in sample) * len(leaves[0]) * work.batch_size
        buffer = np.empty(width, np.result_type(*leaves[0]))

    def share(number: int) -> None:
        torch.set_num_threads(1)
        for start in range(number * work.batch_size, len(dataset), cores * work.batch_size):
            indices = range(start, start + work.batch_size)
            if isinstance(dataset, InMemory):
                parts = [leaf for index in indices for leaf in leaves[index % len(leaves)]]
                np.concatenate(parts, out=buffer[: sum(map(len, parts))])
            else:
                for index in indices:
                    dataset[index]

    _share = share
    pool = stack.enter_context(multiprocessing.get_context("fork").Pool(cores))
    return lambda: pool.map(_run_share, range(cores), 1)


PEERS = {
    "loaderpool": ours,
    "torch": torch_workers,
    "torch, no workers": torch_alone,
    "torchdata": torchdata,
    "limit": limit,
    # These start threads, so they come after all that fork persistent workers.
    "SPDL": spdl,
    "Grain": grain,
}
