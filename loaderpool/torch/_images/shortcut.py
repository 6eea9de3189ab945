"""The shortcut to samples whose images go through torchvision's transforms. It imports Pillow late."""

import gc
import sys
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import ConcatDataset, Subset

from loaderpool._compat import Shortcut
from loaderpool._errors import ignoring
from loaderpool.torch._locator import Locator

from .hooks import Hooks

if TYPE_CHECKING:
    from .datasets import Readers

_LOOKED_AT, _COMPARED = 16, 2  # samples
_TOLD = (
    8  # batches: the stats are brought up to date after each of so many, and then the hooks go if they are of no use
)
_ALL, _SOME = "torchvision's steps are fused", "some of torchvision's steps are fused"
_NO_WORKERS = "{}'s transform is fused only in workers. Set num_workers, or wrap the transform in loaderpool.torch.fuse"
_NO_COMPOSE = "{}'s transform isn't fused. Call its steps through a Compose"
_MADE_ANEW = "No Compose was called twice with the same steps. Make it once, outside __getitem__"
_NO_GAIN = "The transform's steps would be no faster fused. Cropping, resizing and Normalize on PIL images gain most"


def _holds_transform(value: Any, depth: int) -> bool:
    if type(value).__module__.startswith("torchvision.transforms."):
        return True
    if not depth or isinstance(value, type | list | tuple | dict):
        return False
    # Asking for its `__dict__` would make its attributes slower for good.
    held = [
        part
        for each in gc.get_referents(value)[:32]
        for part in (islice(each.values(), 32) if type(each) is dict else [each])
    ]
    return any(_holds_transform(each, depth - 1) for each in held)


class _Images(Shortcut):
    """Readers serve torchvision's own datasets, and in a worker hooks serve any other."""

    def __init__(self, dataset: Any, defer: bool, hooks: Hooks | None, threads: int) -> None:
        self._dataset, self._defer, self._hooks, self._threads = dataset, defer, hooks, threads
        self._readers: Readers | None = None
        self._batches = 0
        self._unseen: str | None = None  # the hint if no transform is come upon

    def samples(self, indices: Sequence[Any], before_sample: Callable[[int], None]) -> Any:
        self._batches += 1
        if self._hooks is not None:
            self._hooks.start_batch(is_alone=self._threads == 1 or self._dataset is None)
        if self._batches == 1 and self._dataset is not None:
            self._readers = self._checked_readers(indices[:_LOOKED_AT], before_sample)
        if self._readers is not None:
            self._readers.start_batch()
        return self._readers

    def _checked_readers(self, indices: Sequence[Any], before_sample: Callable[[int], None]) -> "Readers | None":
        parts, agreed = [self._dataset], 0
        if type(self._dataset) in (Subset, ConcatDataset):
            with ignoring(Exception):
                parts = [Locator().locate(self._dataset, index)[0] for index in indices]
        if any(type(part).__module__.startswith("torchvision.datasets.") for part in parts):
            from .datasets import Readers

            readers = Readers(self._dataset, self._defer)
            for offset, index in enumerate(indices):
                before_sample(offset)
                with ignoring(Exception):  # a bad sample, which will raise again in its turn
                    if (agrees := readers.agrees(index)) is False:
                        self.differs = True
                        return None
                    agreed += bool(agrees)
                if agreed == _COMPARED:
                    break
            if agreed:
                return readers
        if parts and _holds_transform(parts[0], depth=2):
            self._unseen = (_NO_WORKERS if self._hooks is None else _NO_COMPOSE).format(type(parts[0]).__name__)
        return None

    def end_batch(self) -> None:
        hooked = list(self._hooks.hooked.values()) if self._hooks else []
        self.differs |= any(each.differs for each in hooked)
        if self._batches > _TOLD and self._batches % _TOLD:
            return
        fused = [each.fused for each in hooked] + list(self._readers.fused.values() if self._readers else ())
        cuts = [parts for each in fused for parts in each._parts.values()]
        hints = [*(each.hint for each in hooked), *(parts.hint() for parts in cuts)]
        self.hint = next(filter(None, hints), None)
        if any(run.served for parts in cuts for run in parts.runs):
            self.name = _SOME if self.hint else _ALL
        elif self.name is None:
            was_called = self._hooks is not None and self._hooks.was_called
            self.hint = self.hint or (_NO_GAIN if cuts else _MADE_ANEW if was_called else self._unseen)
            self.is_spent = not self._readers and (self._hooks is None or self._batches >= _TOLD)

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.close()


def image_shortcut(dataset: Any, defer: bool, in_worker: bool, threads: int) -> Shortcut | None:
    if "torchvision.transforms" not in sys.modules:
        return None
    return _Images(dataset, defer, Hooks() if in_worker else None, threads)
