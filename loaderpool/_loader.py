"""`Loader`: NumPy batches, with no need for torch."""

import secrets
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal

from loaderpool import _bridge, _options
from loaderpool._base import LoaderBase
from loaderpool._checks import flag
from loaderpool._collate import default_collate, unchanged
from loaderpool._engine import Engine
from loaderpool._feed import Feed
from loaderpool._iterator import Iterator
from loaderpool._order import Batches, KeyedOrder
from loaderpool._pinning import LockedPinner
from loaderpool._plan import Plan
from loaderpool._protocol import Kind

_FIXED = frozenset({"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "shard"})


def _kind_of(dataset: Any) -> Kind:
    if isinstance(dataset, Feed):
        return Kind.FEED
    # torch's word comes first: a Hugging Face stream has __getitem__, and may have __len__.
    if (torch := _bridge.hooks()) and torch.is_stream(dataset):
        return Kind.STREAM
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if hasattr(dataset, "__iter__") and not (indexed and hasattr(dataset, "__len__")):
        return Kind.STREAM
    if not indexed:
        raise TypeError(f"dataset should have __getitem__ or __iter__, but a {type(dataset).__name__} has neither")
    return Kind.MAP


class Loader(LoaderBase):
    """Iterates batches of NumPy arrays that worker processes make. docs/api.md describes each option."""

    __module__ = "loaderpool"

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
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
        shard: tuple[int, int] | Literal["auto"] | None = None,
    ) -> None:
        kind = _kind_of(dataset)
        if kind is Kind.STREAM and (torch := _bridge.hooks()):
            torch.refuse_datapipe(dataset)
        options = _options.clean(kind, locals())
        shuffle = flag("shuffle", shuffle)
        _options.check_order(kind, shuffle, sampler, batch_sampler, options["batch_size"], options["drop_last"])
        _options.check_workers(options)
        self._shard = _options.shard(shard)
        own_order = kind is Kind.MAP and sampler is None and batch_sampler is None
        if own_order and not hasattr(dataset, "__len__"):
            raise TypeError(f"dataset needs __len__ unless a sampler is given, and {type(dataset).__name__} has none")
        if shard is not None and not own_order:
            raise ValueError("shard can't be used with a sampler, a batch_sampler, a stream or a Feed")
        if shard is not None and shuffle and seed is None:
            raise ValueError("shard with shuffle=True needs a seed, the same on every rank")

        self._kind = kind
        self.dataset = dataset
        self.batch_size: int | None = None if batch_sampler is not None else options["batch_size"]
        self.shuffle = shuffle
        self.num_workers: int = options["num_workers"]
        self.collate_fn = collate_fn or (unchanged if options["batch_size"] is None else default_collate)
        self.pin_memory: bool = options["pin_memory"]
        self.drop_last: bool = options["drop_last"]
        self.timeout: float = options["timeout"]
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = _options.context(multiprocessing_context)
        self.prefetch_factor: int | None = options["prefetch_factor"] or (2 if self.num_workers else None)
        self.persistent_workers: bool = options["persistent_workers"]
        self.in_order: bool = options["in_order"]
        self.max_restarts: int = options["max_restarts"]
        self.max_skips: int = options["max_skips"]
        self.threads_per_worker: int = options["threads_per_worker"]
        self.shard = shard if isinstance(shard, str) else self._shard
        self.seed = options["seed"]
        if self.seed is None:
            self.seed = self._drawn_seed = secrets.randbits(48)  # exact even where JSON numbers are doubles
        if own_order:
            sampler = self._order = KeyedOrder(dataset, self.seed % 2**64, shuffle)
        if sampler is not None and self.batch_size is not None:
            batch_sampler = Batches(sampler, self.batch_size, self.drop_last, self._shard or (0, 1))
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self._pinner = LockedPinner()
        self._warned_unsharded = False
        self._iterator: Iterator | None = None
        self._engine = Engine()
        if self._shard is not None:
            len(self)  # raises if a rank would get an empty batch

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and hasattr(self, "_engine"):
            raise ValueError(f"{name} attribute should not be set after Loader is initialized")
        super().__setattr__(name, value)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _plan(self) -> Plan:
        if self.seed is None:
            raise ValueError("seed attribute can't be set to None: a Loader is always keyed")
        pinner = self._pinner
        return self._make_plan(
            plain_batches=type(self.batch_sampler) is Batches and self.batch_size is not None,
            shuffle="sampler",
            shard=self._shard,
            context=_options.context(self.multiprocessing_context),
            make_pinner=lambda: pinner,
            for_torch=False,
        )

    def __iter__(self) -> Iterator:
        torch = _bridge.hooks()
        if self._order is not None and self._shard is None and not self._warned_unsharded and torch:
            world_size = (torch.distributed_rank() or (0, 1))[1]
            if world_size > 1:
                self._warned_unsharded = True
                warnings.warn(
                    f"torch.distributed has {world_size} ranks, and this Loader gives all its samples to each of "
                    'them. Pass shard="auto" to divide them, or shard=(0, 1) if that is meant.',
                    stacklevel=2,
                )
        plan = self._plan()
        if not plan.persistent:
            return Iterator(self._engine, plan)
        if self._iterator is None:
            self._iterator = Iterator(self._engine, plan)
        else:
            self._iterator._restart(plan)
        return self._iterator

    def __len__(self) -> int:
        """The number of batches in a whole epoch. Raises TypeError if that isn't known."""
        return self._plan().batch_count()

    def close(self) -> None:
        super().close()
        self._pinner.close()
