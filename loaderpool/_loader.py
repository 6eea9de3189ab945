"""`Loader`: NumPy batches, with no need for torch."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext
from typing import Any, Literal

from loaderpool._base import LoaderBase
from loaderpool._batch import default_collate, unchanged
from loaderpool._compat import framework
from loaderpool._datasets import as_mix
from loaderpool._engine import Engine, join_frameworks
from loaderpool._errors import show
from loaderpool._options import Options, flag
from loaderpool._order import Batches, Feed, KeyedSampler, check_dataset, check_divisible, divides, resolve_shard
from loaderpool._pipeline import Iterator, LockStage, Plan
from loaderpool._pools import Cluster, check_cluster, check_context
from loaderpool._report import report_at_exit

_FIXED = frozenset({"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "shard"})


def _is_indexed(dataset: Any) -> bool:
    # torch's word comes first: a Hugging Face stream has __getitem__, and may have __len__.
    if isinstance(dataset, Feed) or framework().is_stream(dataset):
        return False
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if hasattr(dataset, "__iter__"):
        return indexed and hasattr(dataset, "__len__")
    if not indexed:
        raise TypeError(f"dataset should have __getitem__ or __iter__, but a {type(dataset).__name__} has neither")
    return True


def _check_together(
    options: Options, indexed: bool, shuffle: bool, sampler: Any, batch_sampler: Any, shard: Any
) -> None:
    """torch's rules, which DataLoader gets from torch itself."""
    for name, value in ("shuffle", shuffle or None), ("sampler", sampler), ("batch_sampler", batch_sampler):
        if value is not None and not indexed:
            raise ValueError(f"{name} option needs a map-style dataset, with __getitem__ and __len__")
        if not (value is None or value is True or hasattr(value, "__iter__") or hasattr(value, "__getitem__")):
            raise TypeError(f"{name} should be iterable, but got {name}={show(value)}")
    if sampler is not None and shuffle:
        raise ValueError("sampler option is mutually exclusive with shuffle")
    if batch_sampler is not None and (options.batch_size != 1 or shuffle or sampler is not None or options.drop_last):
        raise ValueError("batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last")
    if options.batch_size is None and options.drop_last and shard is None:
        raise ValueError("batch_size=None option disables auto-batching and is mutually exclusive with drop_last")
    for name in "prefetch_factor", "persistent_workers", "multiprocessing_context":
        if getattr(options, name) and not options.num_workers:
            raise ValueError(f"{name} option needs num_workers > 0")


@dataclass(eq=False, repr=False)
class _NumPyEngine(Engine):
    stage: LockStage = field(default_factory=LockStage)

    def plan(self, loader: Any) -> Plan:
        if loader.seed is None:
            raise ValueError("seed attribute can't be set to None: a Loader always has a seed")
        stages: list[Any] = [self.stage]
        only_groups = type(loader.batch_sampler) is Batches and loader.batch_size is not None
        return self._make_plan(loader, stages.copy, loader.batch_sampler if only_groups else None)

    def close(self) -> None:
        super().close()
        self.stage.close()


class Loader(LoaderBase):
    """Iterates batches of NumPy arrays that worker processes make. It needs no torch.

        with Loader(dataset, batch_size=32, shuffle=True, num_workers=4, seed=0) as loader:
            for features, labels in loader:
                ...

    Args:
        dataset: An object with `__getitem__` and `__len__`, a stream with `__iter__`, or a `Feed`. For all workers
            to share a stream, split it with `get_worker_info()`.
        batch_size: Samples in a batch. None gives single samples.
        shuffle: Whether each epoch has a new order.
        sampler: An iterable of indices, in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, in place of `batch_size`, `shuffle` and `sampler`.
        num_workers: Worker processes. With 0, `next()` does the loading. "auto" is this rank's CPUs, less one.
        collate_fn: Makes a batch from a list of samples, in the worker.
        pin_memory: Keeps batches from being swapped out. It doesn't speed up copies to a GPU.
        drop_last: Leaves out a short last batch, or with `shard` a last step that can't be whole on every rank.
        timeout: Seconds to wait for a worker's batch before `WorkerTimeoutError`. 0 is no limit.
        worker_init_fn: Called in each worker with its id, after seeding.
        multiprocessing_context: "fork", "spawn", "forkserver" or a context. The default is multiprocessing's.
        prefetch_factor: Batches in the making for each worker, 2 unless given.
        persistent_workers: Keeps the workers between epochs, for as long as the dataset stays the same.
        in_order: False delivers batches as they finish.
        seed: Decides the order and the random numbers of each epoch, whatever `num_workers` is (a stream needs the
            same number). Given None, the loader picks one and keeps it as `seed`.
        max_restarts: Dead or timed-out workers that an epoch may replace. Not for a stream.
        max_skips: Samples that an epoch may leave out, because they raise, or twice kill a worker. Not for a stream.
        threads_per_worker: Threads that fetch one batch's samples side by side, for slow storage. Not for a stream.
        shortcuts: Allows faster ways to the same batches, for tables and for torchvision's transforms.
        overlap_epochs: Workers begin the next epoch before it is asked for. Needs `persistent_workers`.
        shard: Gives this rank only its part of each epoch: `(rank, world_size)`, or "auto" under torchrun, MPI or
            srun. With `shuffle`, a sampler or a `Feed` it needs `seed`. `(0, 1)` says that you divide the data
            yourself, and leaves the rank out of all random numbers.
        cluster: A `loaderpool.ray.RayCluster`, to run the workers on other machines.
    """

    __module__ = "loaderpool"

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        seed: int | None = None,
        max_restarts: int = 0,
        max_skips: int = 0,
        threads_per_worker: int = 1,
        shortcuts: bool = True,
        overlap_epochs: bool = False,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        options, shuffle = Options.of(locals()), flag("shuffle", shuffle)
        engine = _NumPyEngine(_is_indexed(dataset), resolve_shard(shard))
        if not engine.indexed and framework().is_datapipe(dataset):
            raise TypeError(
                "Loader doesn't support a DataPipe: without torch's own sharding, each worker would repeat all its "
                "items. Use loaderpool.torch.DataLoader, or an ordinary dataset."
            )
        check_dataset(dataset, engine.indexed, options)
        engine.cluster = check_cluster(cluster, num_workers)
        check_context(options.multiprocessing_context)
        _check_together(options, engine.indexed, shuffle, sampler, batch_sampler, shard)
        own_order = engine.indexed and sampler is None and batch_sampler is None
        if own_order and not hasattr(dataset, "__len__"):
            raise TypeError(f"dataset needs __len__ unless a sampler is given, and {type(dataset).__name__} has none")
        if divides(shard):
            check_divisible(dataset, engine.indexed, sampler if batch_sampler is None else batch_sampler, seed)
        shuffle = shuffle and not as_mix(dataset)
        if shard is not None and shuffle and seed is None:
            raise ValueError("shard with shuffle=True needs a seed, the same on every rank")

        vars(self).update(vars(options))
        vars(self).setdefault("cluster", cluster)  # a subclass may have one of its own
        self.dataset, self.shuffle, self.shard = dataset, shuffle, shard if isinstance(shard, str) else engine.shard
        self.batch_size: int | None = options.batch_size if batch_sampler is None else None
        self.collate_fn = collate_fn or (unchanged if options.batch_size is None else default_collate)
        self.prefetch_factor = options.prefetch if options.num_workers else None
        if self.seed is None:
            self.seed = engine.drawn_seed = secrets.randbits(48)  # exact even where JSON numbers are doubles
        if own_order:
            sampler = engine.own_sampler = KeyedSampler(dataset, self.seed % 2**64, shuffle)
        if sampler is not None and self.batch_size is not None:
            batch_sampler = Batches(sampler, self.batch_size, options.drop_last, engine.shard or (0, 1))
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self._iterator: Iterator | None = None
        self._loaderpool = engine
        report_at_exit(engine.kept, self.__repr__)
        join_frameworks()
        if divides(shard) or overlap_epochs:
            engine.check(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and hasattr(self, "_loaderpool"):
            raise ValueError(f"{name} attribute should not be set after Loader is initialized")
        super().__setattr__(name, value)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __iter__(self) -> Iterator:
        plan = (engine := self._loaderpool).plan(self)
        if engine.own_sampler is not None and engine.shard is None and plan.source.world_size > 1:
            engine.kept.warn_once(
                f"torch.distributed has {plan.source.world_size} ranks, and this Loader gives all its samples to each "
                'of them. Pass shard="auto" to divide them, or shard=(0, 1) if that is meant.'
            )
        if not (plan.source.options.persistent_workers and plan.source.options.num_workers):
            return Iterator(engine.kept, plan)
        if (iterator := self._iterator) is None:
            iterator = self._iterator = Iterator(engine.kept, plan)
        else:
            iterator = self._iterator = iterator._successor()
            iterator._restart(plan)
        return iterator

    def __len__(self) -> int:
        """The number of batches in a whole epoch. Raises TypeError if that isn't known."""
        join_frameworks()
        engine = self._loaderpool
        engine.kept.length_was_asked = not engine.indexed
        return engine.plan(self).source.batch_count()
