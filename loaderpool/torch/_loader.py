"""`DataLoader`: torch's class, with our engine in place of its iterators."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.utils.data
from torch.utils.data import BatchSampler, Dataset, IterableDataset, RandomSampler, Sampler, SequentialSampler

from loaderpool._base import LoaderBase
from loaderpool._compat import WeakBag, load_framework
from loaderpool._errors import warn
from loaderpool._options import Options, flag
from loaderpool._order import Batches, Feed, KeyedSampler, check_dataset, divides, resolve_shard
from loaderpool._pipeline import END, BetweenIterators, Iterator, Plan, Stage
from loaderpool._pools import Cluster, check_cluster, makes_processes
from loaderpool._report import report_at_exit

from . import _private
from ._device import check_device, make_transfer, needs_pinning
from ._pinning import pinning_for, pinning_stages
from ._repeated_order import OrderWatch
from ._stock import ResumedTorchRng, StockRandomness
from ._unpatched import is_unpatched

T_co = TypeVar("T_co", covariant=True)

IterableDataset.register(Feed)

_SHUFFLES = {RandomSampler: "shuffled", SequentialSampler: "sequential"}
# Only a marker: Lightning leaves such iterators out when it pickles.
_TorchIterator: Any = getattr(_private, "BaseDataLoaderIter", object)
_profiler_enabled = getattr(_private, "profiler_enabled", lambda: True)
BYPASSED = (
    "{} makes an iterator of its own, so loaderpool's engine and options aren't used for it. Its batches are as they "
    "were. To have the engine, give its dataset to loaderpool.torch.DataLoader."
)


class _KeyedShuffle(KeyedSampler, Sampler[int]):
    """Not a RandomSampler, which frameworks would swap for one of theirs that ignores the seed."""


class _KeyedSequence(KeyedSampler, SequentialSampler):
    """A SequentialSampler, so that frameworks know it doesn't shuffle, that can be told the epoch."""


class TorchIterator(Iterator, _TorchIterator):  # type: ignore[misc]
    """Also has the private attributes of torch's iterators that many programs use."""

    _reported_length: int | None = None  # the length of a stream, if len(loader) was asked for
    _order_watch: OrderWatch

    @classmethod
    def _of(cls, loader: "DataLoader[Any]", plan: Plan) -> "TorchIterator":
        iterator = cls(loader._lp_kept, plan)
        iterator._order_watch = loader._lp_order_watch
        iterator._follow(loader)
        return iterator

    def _first(self, pipeline: Any) -> Any:
        self._order_watch.begin(self._plan.source, self._counters, self._kept.warn_once)
        return super()._first(pipeline)

    def _follow(self, loader: "DataLoader[Any]") -> None:
        self._reported_length = loader._IterableDataset_len_called
        # record_function costs a fifth of a small batch, even when nothing records.
        self._is_watched = _profiler_enabled if self._reported_length is None else lambda: True

    def _prepare_with_care(self) -> Any:
        if _profiler_enabled():
            kind = "MultiProcessing" if self._plan.source.options.num_workers else "SingleProcess"
            with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"):
                batch = super()._prepare_with_care()
        else:
            batch = super()._prepare_with_care()
        if self._counters.totals.batches == self._reported_length and batch is not END:
            length, self._reported_length = self._reported_length, None
            warn(
                f"Length of IterableDataset was reported to be {length}, but more batches than that have been "
                "fetched. With workers, see that each reads only its own part."
            )
        return batch

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._restart(loader._lp_plan())
        self._follow(loader)
        if loader.persistent_workers and getattr(loader, "_iterator", self) is None:
            loader._iterator = self  # it was closed meanwhile, and torch returns this next

    @property
    def _workers(self) -> list[Any]:
        return [] if self._pipeline is None else self._pipeline.pool.handles()

    _num_yielded = property(lambda self: self._counters.totals.batches)
    _num_workers = property(lambda self: self._plan.source.options.num_workers)
    _dataset = property(lambda self: self._plan.source.dataset)
    _base_seed = property(lambda self: self._epoch and self._epoch.seeds.base)

    def _next_data(self) -> Any:
        return Iterator.__next__(self)

    def _shutdown_workers(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()


def pass_on_workers(loader: Any) -> None:
    """Before torch's `__iter__`, which would restart an iterator that the program may still be using."""
    if isinstance(loader._iterator, TorchIterator) and loader.persistent_workers and loader.num_workers:
        loader._iterator = loader._iterator._successor()


def _check_shard(options: Options, indexed: bool, sampler: Any, batch_sampler: Any, shuffle: Any) -> tuple[None, Any]:
    """Returns the `sampler` and `shuffle` arguments. A framework that rebuilds a loader passes our own sampler back."""
    if options.seed is None:
        raise ValueError("shard needs a seed, the same on every rank")
    if not indexed:
        raise ValueError("shard can't be used with a stream or a Feed, except (0, 1), which divides nothing")
    if batch_sampler is not None or not (sampler is None or isinstance(sampler, KeyedSampler)):
        raise ValueError(
            "shard can't be used with a sampler or a batch_sampler, except (0, 1). If a framework added one, it would "
            "divide the samples a second time: leave out shard, or in Lightning set use_distributed_sampler=False."
        )
    return None, shuffle if sampler is None else sampler.shuffle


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
        drop_last: Leaves out a short last batch.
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
        shortcuts: Allows faster ways to the same batches, for well-known datasets such as `ImageFolder` and tables.
        overlap_epochs: Workers begin the next epoch before it is asked for. Needs `persistent_workers` and `seed`.
        shard: Gives this rank only its part of each epoch: `(rank, world_size)`, or "auto" under torchrun, MPI or
            srun. It takes the place of a `DistributedSampler`, and needs `seed`. `(0, 1)` says that you divide the data
            yourself, and leaves the rank out of all random numbers.
        device: Batches arrive on this device, such as "cuda". With workers they are copied ahead of `next()`.
        cluster: A `loaderpool.ray.RayCluster`, to run the workers on other machines.
    """

    __module__ = "loaderpool.torch"
    _lp_device: torch.device | None = None
    _lp_more_options = "shard", "device", "cluster"  # ours, beside those of Options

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
        if shard is not None:
            if divides(shard) or (indexed and sampler is None and batch_sampler is None):
                sampler, shuffle = _check_shard(options, indexed, sampler, batch_sampler, shuffle)
            self._lp_shard = resolve_shard(shard, load_framework().distributed_rank())
        self._lp_device, self._lp_cluster = check_device(device), check_cluster(cluster, num_workers)
        shard = shard if isinstance(shard, str) else self._lp_shard
        for name, given in ("shard", shard), ("device", device), ("cluster", cluster):
            if given is not None or not hasattr(self, name):  # a subclass may have one of its own
                setattr(self, name, given)
        if options.seed is not None and indexed and sampler is None and batch_sampler is None:
            kind: Any = _KeyedShuffle if shuffle else _KeyedSequence
            sampler = self._lp_own_sampler = kind(dataset, options.seed % 2**64, bool(shuffle))
            shuffle = False
        self._lp_keyed = seed is not None
        # Lightning rebuilds a loader from its public attributes, so each option is one.
        for name in Options.names(ours=True):
            if name != "seed" or self._lp_keyed or not hasattr(self, "seed"):  # a subclass may have a `seed` of its own
                setattr(self, name, getattr(options, name))
        theirs = {name: getattr(options, name) for name in Options.names(ours=False)}
        theirs.update(shuffle=shuffle, sampler=sampler, batch_sampler=batch_sampler, generator=generator)
        super().__init__(dataset, pin_memory_device=pin_memory_device, **theirs)  # type: ignore[arg-type]
        if self._lp_shard and divides(shard) and options.batch_size is not None:
            vars(self)["batch_sampler"] = Batches(self.sampler, options.batch_size, options.drop_last, self._lp_shard)
        self._lp_prepare(indexed, report=True)
        self._lp_join_frameworks()
        if not self._lp_left_to_torch() and (options.overlap_epochs or divides(shard)):
            self._lp_plan().source.batch_count()  # raises if a rank would get an empty batch, or nothing can overlap

    def _lp_prepare(self, indexed: bool, report: bool) -> None:
        self._lp_indexed = indexed
        self._lp_resumed_rng = ResumedTorchRng()
        self._lp_torch_iterators: WeakBag[Any] = WeakBag()
        self._lp_kept = BetweenIterators()
        self._lp_order_watch = OrderWatch()
        if report:
            report_at_exit(self._lp_kept, self.__repr__)

    def _lp_options(self) -> Options:
        return self._lp_read_options() if self._lp_keyed else self._lp_read_options(seed=None)

    def _lp_given(self) -> dict[str, Any]:
        """All our own options."""
        options = self._lp_options()
        ours = {name: getattr(options, name) for name in Options.names(ours=True)}
        return ours | {name: value for name in self._lp_more_options if (value := getattr(self, f"_lp_{name}"))}

    def _lp_in_use(self) -> list[str]:
        return [name for name, value in self._lp_given().items() if value != getattr(Options, name, None)]

    def _lp_left_to_torch(self) -> str:
        """What only torch's own iterator can serve, if anything. With an option of ours, that is an error."""
        if load_framework().is_datapipe(self.dataset):
            what = "a DataPipe"  # its sharding and shuffling live in that iterator
        elif not makes_processes(self.multiprocessing_context):
            what = "a multiprocessing_context that makes threads"
        else:
            return ""
        for name in self._lp_in_use():
            raise TypeError(f"{name} can't be used with {what}, which runs on torch's own iterator. Leave it out.")
        return what

    def _lp_stages(self) -> Callable[[], list[Stage]]:
        return partial(pinning_stages, self.pin_memory_device)

    def _lp_plan(self, **inputs: Any) -> Plan:
        batches = self._index_sampler
        only_groups = type(batches) in (BatchSampler, Batches) and is_unpatched(batches, "__iter__")
        grouper = batches if only_groups and self.batch_sampler is not None else None
        shuffle = _SHUFFLES.get(type(batches if grouper is None else batches.sampler), "sampler")
        stock = None if self._lp_keyed else StockRandomness(self.generator, self._lp_resumed_rng)
        inputs.update(shuffle=shuffle, shard=self._lp_shard)
        plan = self._lp_make_plan(self._lp_options(), self._lp_stages(), grouper, True, stock, **inputs)
        if (device := self._lp_device) is None:
            return plan
        make_stages = partial(pinning_for, device) if needs_pinning(device) else plan.make_stages
        has_workers = plan.source.options.num_workers > 0
        return replace(plan, make_stages=make_stages, make_transfer=partial(make_transfer, device, has_workers))

    def __iter__(self) -> Any:
        pass_on_workers(self)
        return super().__iter__()

    def _get_iterator(self) -> Any:
        """torch's own `__iter__` calls this, and a persistent iterator's `_reset`. Subclasses wrap it."""
        if what := self._lp_left_to_torch():
            self._lp_kept.warn_once(
                f"With {what}, this loader runs on torch's own iterator, without loaderpool's speed, diagnoses or "
                "state_dict(). To have those, do without it."
            )
            self._lp_torch_iterators.add(theirs := super()._get_iterator())
            return theirs
        return TorchIterator._of(self, self._lp_plan())

    @property
    def _auto_collation(self) -> bool:
        """torch's own iterators read this as they start."""
        if _private.is_starting_iterator(sys._getframe(1)) and not self._lp_left_to_torch():
            self._lp_kept.warn_once(BYPASSED.format(type(self).__name__))
        return self.batch_sampler is not None

    def check_worker_number_rationality(self) -> None:
        """torch's warning compares the workers with this machine's CPUs."""
        if self._lp_cluster is None:
            super().check_worker_number_rationality()

    def __len__(self) -> int:
        self._lp_join_frameworks()
        if self._lp_shard not in (None, (0, 1)):
            return self._lp_plan().source.batch_count()
        self._lp_kept.length_was_asked = not self._lp_indexed
        return super().__len__()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._lp_left_to_torch() else super().state_dict()

    state_dict.__doc__ = LoaderBase.state_dict.__doc__

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and (what := self._lp_left_to_torch()):
            raise ValueError(f"With {what}, this loader can't resume. Do without it, or don't load the state.")
        super().load_state_dict(state)

    load_state_dict.__doc__ = LoaderBase.load_state_dict.__doc__

    def close(self) -> None:
        for iterator in self._lp_torch_iterators:
            getattr(iterator, "_shutdown_workers", list)()
        super().close()

    close.__doc__ = LoaderBase.close.__doc__

    def __getstate__(self) -> dict[str, Any]:
        fresh = {
            "_lp_resumed_rng": ResumedTorchRng(),
            "_lp_torch_iterators": WeakBag(),
            "_lp_order_watch": OrderWatch(),
        }
        return super().__getstate__() | fresh

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this just before it would swap in torch's loader."""
        self._lp_join_frameworks()
        return False
