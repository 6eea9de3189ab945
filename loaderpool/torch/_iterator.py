"""Our iterator as torch, and the programs that reach into torch's, expect it."""

from typing import Any

import torch

from loaderpool._errors import warn
from loaderpool._pipeline import END, Iterator, Plan

from . import _private

# Only a marker: Lightning leaves such iterators out when it pickles.
_TorchIterator: Any = getattr(_private, "BaseDataLoaderIter", object)
_profiler_enabled = getattr(_private, "profiler_enabled", lambda: True)


class TorchIterator(Iterator, _TorchIterator):  # type: ignore[misc]
    """Also has the private attributes of torch's iterators that many programs use."""

    _reported_length: int | None = None  # the length of a stream, if len(loader) was asked for

    def __init__(self, loader: Any, plan: Plan) -> None:
        super().__init__(loader._loaderpool.kept, plan)
        self._order_watch = loader._loaderpool.order_watch
        self._follow(loader)

    def _first(self, pipeline: Any) -> Any:
        self._order_watch.begin(self._plan.source, self._counters, self._kept.warn_once)
        return super()._first(pipeline)

    def _follow(self, loader: Any) -> None:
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
        self._restart(loader._loaderpool.plan(loader))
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
