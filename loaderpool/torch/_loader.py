"""`DataLoader`: torch's class, with our engine in place of its iterators."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
import torch.utils.data
from torch.utils.data import Dataset, IterableDataset, Sampler, SequentialSampler

from loaderpool._base import LoaderBase
from loaderpool._compat import load_framework
from loaderpool._datasets import as_mix
from loaderpool._engine import join_frameworks
from loaderpool._options import Options, flag
from loaderpool._order import Batches, Feed, KeyedSampler, check_dataset, check_divisible, divides, resolve_shard
from loaderpool._pools import Cluster, check_cluster
from loaderpool._report import report_at_exit

from . import _private
from ._device import check_device
from ._engine import TorchEngine
from ._iterator import TorchIterator, pass_on_workers
from ._samplers import unshuffled

T_co = TypeVar("T_co", covariant=True)

IterableDataset.register(Feed)

BYPASSED = (
    "{} makes an iterator of its own, so loaderpool's engine and options aren't used for it. Its batches are as they "
    "were. To have the engine, give its dataset to loaderpool.torch.DataLoader."
)


class _KeyedShuffle(KeyedSampler, Sampler[int]):
    """Not a RandomSampler, which frameworks would swap for one of theirs that ignores the seed."""


class _KeyedSequence(KeyedSampler, SequentialSampler):
    """A SequentialSampler, so that frameworks know it doesn't shuffle, that can be told the epoch."""


def arguments_of(loader: Any) -> dict[str, Any]:
    """torch's own arguments, but for the dataset, that give a loader like this one."""
    names = {*Options.names(ours=False), "generator", "pin_memory_device"} - {"batch_size", "drop_last"}
    arguments = {name: getattr(loader, name) for name in names}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return arguments | {"batch_sampler": loader.batch_sampler}
    arguments.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
    return arguments if isinstance(loader.dataset, IterableDataset) else arguments | {"sampler": loader.sampler}


class DataLoader(LoaderBase, torch.utils.data.DataLoader[T_co]):
    """A replacement for `torch.utils.data.DataLoader`. Without `seed` it gives the same batches, bit for bit.

    To resume exactly, pass `seed` and save `state_dict()` with your model. The options from `seed` on are loaderpool's.

    Args:
        dataset: A map-style dataset, an `IterableDataset` (a stream), or a `loaderpool.Feed`.
        batch_size: Samples in a batch. None gives single samples.
        shuffle: Whether each epoch has a new order.
        sampler: An iterable of indices, in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, in place of `batch_size`, `shuffle` and `sampler`.
        num_workers: Worker processes. With 0, `next()` does the loading. "auto" is this rank's CPUs, less one.
        collate_fn: Makes a batch from a list of samples, in the worker.
        pin_memory: Puts tensors in page-locked memory, for faster copies to a GPU.
        drop_last: Leaves out a short last batch, or with `shard` a last step that can't be whole on every rank.
        timeout: Seconds to wait for a worker's batch before `WorkerTimeoutError`. 0 is no limit.
        worker_init_fn: Called in each worker with its id, after seeding.
        multiprocessing_context: "fork", "spawn", "forkserver" or a context. The default is multiprocessing's.
        generator: What the shuffle and the workers' seeds are drawn from, as in torch. Not with `seed`.
        prefetch_factor: Batches in the making for each worker, 2 unless given.
        persistent_workers: Keeps the workers between epochs, for as long as the dataset stays the same.
        pin_memory_device: As in torch, which has deprecated it.
        in_order: False delivers batches as they finish.
        seed: Decides the order and the augmentation of each epoch, whatever `num_workers` is (a stream needs the same
            number). Given None, they are torch's.
        max_restarts: Dead or timed-out workers that an epoch may replace. Not for a stream.
        max_skips: Samples that an epoch may leave out, because they raise, or twice kill a worker. Not for a stream.
        threads_per_worker: Threads that fetch one batch's samples side by side, for slow storage. Not for a stream.
        shortcuts: Allows faster ways to the same batches, for tables and for torchvision's transforms.
        overlap_epochs: Workers begin the next epoch before it is asked for. Needs `persistent_workers` and `seed`.
        shard: Gives this rank only its part of each epoch: `(rank, world_size)`, or "auto" under torchrun, MPI or
            srun. It takes the place of a `DistributedSampler`, and needs `seed`. `(0, 1)` says that you divide the data
            yourself, and leaves the rank out of all random numbers.
        device: Batches arrive on this device, such as "cuda". With workers they are copied ahead of `next()`.
        cluster: A `loaderpool.ray.RayCluster`, to run the workers on other machines.
    """

    __module__ = "loaderpool.torch"
    _loaderpool: TorchEngine

    def __init__(
        self,
        dataset: Dataset[T_co] | Feed[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[Any] | Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        max_restarts: int = 0,
        max_skips: int = 0,
        threads_per_worker: int = 1,
        shortcuts: bool = True,
        overlap_epochs: bool = False,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        device: torch.device | str | int | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        options, shuffle = Options.of(locals()), shuffle if shuffle is None else flag("shuffle", shuffle)
        indexed = not isinstance(dataset, IterableDataset)
        check_dataset(dataset, indexed, options)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator should be a torch.Generator, but got a {type(generator).__name__}")
        if generator is not None and seed is not None:
            raise ValueError("seed option is mutually exclusive with generator: the seed decides every draw")
        if as_mix(dataset) and batch_sampler is None and not (shuffle and sampler is not None):
            shuffle, sampler = False, unshuffled(sampler, dataset)
        engine = TorchEngine(indexed, keyed=seed is not None)
        if shard is not None:
            # A framework that rebuilds a loader passes our own sampler back.
            if isinstance(sampler, KeyedSampler) and divides(shard):
                shuffle, sampler = sampler.shuffle, None
            if seed is None and (divides(shard) or (indexed and sampler is None and batch_sampler is None)):
                raise ValueError("shard needs a seed, the same on every rank")
            if divides(shard):
                check_divisible(dataset, indexed, sampler if batch_sampler is None else batch_sampler, seed)
            engine.shard = resolve_shard(shard, load_framework().distributed_rank())
        engine.device, engine.cluster = check_device(device), check_cluster(cluster, num_workers)
        shard = shard if isinstance(shard, str) else engine.shard
        for name, given in ("shard", shard), ("device", device), ("cluster", cluster):
            if given is not None or not hasattr(self, name):  # a subclass may have one of its own
                setattr(self, name, given)
        if options.seed is not None and indexed and sampler is None and batch_sampler is None:
            kind: Any = _KeyedShuffle if shuffle else _KeyedSequence
            sampler = engine.own_sampler = kind(dataset, options.seed % 2**64, bool(shuffle))
            shuffle = False
        # Lightning rebuilds a loader from its public attributes, so each option is one.
        for name in Options.names(ours=True):
            if name != "seed" or engine.keyed or not hasattr(self, "seed"):  # a subclass may have a `seed` of its own
                setattr(self, name, getattr(options, name))
        self._loaderpool = engine
        theirs = {name: getattr(options, name) for name in Options.names(ours=False)}
        theirs.update(shuffle=shuffle, sampler=sampler, batch_sampler=batch_sampler, generator=generator)
        drops_steps = shard is not None and options.batch_size is None and options.drop_last  # which torch refuses
        theirs["drop_last"] = options.drop_last and not drops_steps
        super().__init__(dataset, pin_memory_device=pin_memory_device, **theirs)  # type: ignore[arg-type]
        if drops_steps:
            vars(self)["drop_last"] = True
        if engine.shard and divides(shard) and indexed and self.batch_size is not None:
            vars(self)["batch_sampler"] = Batches(self.sampler, self.batch_size, options.drop_last, engine.shard)
        report_at_exit(engine.kept, self.__repr__)
        join_frameworks()
        if not engine.left_to_torch(self) and (options.overlap_epochs or divides(shard)):
            engine.check(self)

    def __iter__(self) -> Any:
        pass_on_workers(self)
        return super().__iter__()

    def _get_iterator(self) -> Any:
        """torch's own `__iter__` calls this, and a persistent iterator's `_reset`. Subclasses wrap it."""
        engine = self._loaderpool
        if what := engine.left_to_torch(self):
            engine.kept.warn_once(
                f"With {what}, this loader runs on torch's own iterator, without loaderpool's speed, diagnoses or "
                "state_dict(). To have those, do without it."
            )
            engine.torch_iterators.add(theirs := super()._get_iterator())
            return theirs
        return TorchIterator(self, engine.plan(self))

    @property
    def _auto_collation(self) -> bool:
        """torch's own iterators read this as they start."""
        if _private.is_starting_iterator(sys._getframe(1)) and not self._loaderpool.left_to_torch(self):
            self._loaderpool.kept.warn_once(BYPASSED.format(type(self).__name__))
        return self.batch_sampler is not None

    def check_worker_number_rationality(self) -> None:
        """torch's warning compares the workers with this machine's CPUs. An adopted class gets its engine later."""
        if "_loaderpool" not in vars(self) or self._loaderpool.cluster is None:
            super().check_worker_number_rationality()

    def __len__(self) -> int:
        join_frameworks()
        engine = self._loaderpool
        if engine.shard not in (None, (0, 1)):
            return engine.plan(self).source.batch_count()
        engine.kept.length_was_asked = not engine.indexed
        return super().__len__()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this just before it would swap in torch's loader."""
        join_frameworks()
        return False
