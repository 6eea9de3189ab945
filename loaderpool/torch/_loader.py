"""`DataLoader`: torch's class, with our engine in place of its iterators."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.utils.data
from torch._C._autograd import _profiler_enabled
from torch.utils.data import BatchSampler, Dataset, IterableDataset, RandomSampler, Sampler, SequentialSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from loaderpool import _bridge, _options
from loaderpool._base import CHECKED, LoaderBase
from loaderpool._checks import flag
from loaderpool._engine import Engine
from loaderpool._feed import Feed
from loaderpool._iterator import Iterator
from loaderpool._order import KeyedOrder
from loaderpool._plan import Plan
from loaderpool._protocol import Kind
from loaderpool.torch import _pinner

T_co = TypeVar("T_co", covariant=True)

IterableDataset.register(Feed)

_SHUFFLES = {RandomSampler: "shuffled", SequentialSampler: "sequential"}


class _KeyedShuffle(KeyedOrder, Sampler[int]):
    """Not a RandomSampler, which frameworks would swap for one of theirs that ignores the seed."""


class _KeyedSequence(KeyedOrder, SequentialSampler):
    """A SequentialSampler, so that frameworks know it doesn't shuffle, that can be told the epoch."""


class _Iterator(Iterator, _BaseDataLoaderIter):  # type: ignore[misc]
    """The second base is only a marker: Lightning leaves such iterators out when it pickles."""

    _promised: int | None = None  # the length of a stream, if len(loader) was asked for

    def __next__(self) -> Any:
        # record_function costs a fifth of a small batch, even when nothing records.
        if _profiler_enabled():
            kind = "MultiProcessing" if self._plan.job.num_workers else "SingleProcess"
            with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"):
                batch = Iterator.__next__(self)
        else:
            batch = Iterator.__next__(self)
        if self._promised is not None and self._record.batches == self._promised + 1:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self._promised}, but more batches than that have "
                "been fetched. With workers, see that each reads only its own part.",
                stacklevel=2,
            )
        return batch

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._restart(loader._plan())
        self._promised = loader._IterableDataset_len_called

    def _shutdown_workers(self) -> None:
        """Private in torch, but many programs call it."""
        self._pool.close()


def _draw_base_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class DataLoader(LoaderBase, torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader with four more options. docs/api.md describes them, and docs/from-torch.md what differs."""

    __module__ = "loaderpool.torch"

    def __init__(
        self,
        dataset: Dataset[T_co] | Feed[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[Any] | Iterable[Any] | None = None,
        num_workers: int = 0,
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
    ) -> None:
        given = locals()
        _bridge.load().refuse_datapipe(dataset)
        kind = (
            Kind.FEED
            if isinstance(dataset, Feed)
            else Kind.STREAM
            if isinstance(dataset, IterableDataset)
            else Kind.MAP
        )
        options = _options.clean(kind, {name: given[name] for name in CHECKED})
        shuffle = flag("shuffle", shuffle)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator should be a torch.Generator, but got a {type(generator).__name__}")
        if generator is not None and seed is not None:
            raise ValueError("seed option is mutually exclusive with generator: the seed decides every draw")
        order = None
        if seed is not None and kind is Kind.MAP and sampler is None and batch_sampler is None:
            sampler = order = (_KeyedShuffle if shuffle else _KeyedSequence)(dataset, options["seed"] % 2**64, shuffle)  # type: ignore[arg-type]
            shuffle = False
        # Lightning rebuilds a loader from its public attributes, so each option is one.
        self._keyed = options.pop("seed") is not None
        if self._keyed or not hasattr(self, "seed"):  # a subclass may have a `seed` of its own
            self.seed = None if seed is None else operator.index(seed)
        self.max_restarts: int = options.pop("max_restarts")
        self.max_skips: int = options.pop("max_skips")
        self.threads_per_worker: int = options.pop("threads_per_worker")
        super().__init__(
            dataset,  # type: ignore[arg-type]
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            pin_memory_device=pin_memory_device,
            **options,
        )
        self._kind = kind
        self._order = order
        self._engine = Engine()

    def _plan(self) -> Plan:
        batches = self._index_sampler
        plain = type(batches) is BatchSampler and self.batch_sampler is not None
        plan = self._make_plan(
            plain_batches=plain,
            shuffle=_SHUFFLES.get(type(batches.sampler if plain else batches), "sampler"),
            shard=None,
            context=self.multiprocessing_context,
            make_pinner=partial(_pinner.make_pinner, self.pin_memory_device),
            for_torch=True,
        )
        plan.draw_base_seed = partial(_draw_base_seed, self.generator)
        return plan

    def _get_iterator(self) -> _Iterator:
        """torch's own `__iter__` calls this, and a persistent iterator's `_reset`. Subclasses wrap it."""
        iterator = _Iterator(self._engine, self._plan())
        iterator._promised = self._IterableDataset_len_called
        return iterator

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this just before it swaps in torch's loader, and offers no other hook."""
        if sys._getframe(1).f_code.co_name == "prepare_data_loader" and not vars(self).get("_being_prepared"):
            warnings.warn(
                "accelerator.prepare() replaces this loader with torch's own, without loaderpool's workers and "
                "options. Use loaderpool.torch.prepare(accelerator, loader) instead.",
                stacklevel=2,
            )
        return False
