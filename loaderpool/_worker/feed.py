"""The workers' half of a Feed: one reads its source, and the others transform what that one has read."""

from collections.abc import Callable
from typing import Any

from loaderpool._batch import Builder, Gatherer
from loaderpool._objects import tree

from .indexed import IndexedFetcher
from .stream import StreamFetcher


class Feeder(StreamFetcher):
    is_worker = False  # a source that split itself among workers would lose most of its items

    def stream_number(self) -> int:
        return 2**32  # its id depends on num_workers, and its draws mustn't

    def _iterable(self) -> Any:
        return self.spec.dataset.source()

    def _builder(self) -> Builder:
        return Gatherer(lambda items, batched: items if batched else items[0], self.spec.batched, keep=tree.duplicate)


class _ByItem:
    """A dataset whose indices are the items."""

    def __init__(self, transform: Callable[[Any], Any], may_retry: bool) -> None:
        self._transform = transform
        self._may_retry = may_retry

    def __getitem__(self, item: Any) -> Any:
        # A transform may work in place, and a retry mustn't see the result.
        return self._transform(tree.duplicate(item) if self._may_retry else item)


class Transformer(IndexedFetcher):
    names_are_places = True

    def indexable(self) -> Any:
        return _ByItem(self.spec.dataset.transform, self.options.max_skips > 0)
