"""Lightning Fabric. Its wrapper has no state, and tells the sampler an epoch from a count that starts at 0."""

import functools
import weakref
from typing import Any

from loaderpool._base import LoaderBase
from loaderpool._compat import Known
from loaderpool._order import Checkpoint, ResumePolicy

from ._intercept import intercept


class _Counting(ResumePolicy):
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)

    def loaded(self, checkpoint: Checkpoint) -> None:
        if (wrapper := self._wrapper()) is not None:
            told = checkpoint.sampler_epoch
            wrapper._num_iter_calls = checkpoint.following if told is None else told + (not checkpoint.goes_on)


def _wrap(theirs: Any, wrapper: Any, *arguments: Any, **keywords: Any) -> None:
    theirs(wrapper, *arguments, **keywords)
    if issubclass(type(loader := wrapper._dataloader), LoaderBase):
        wrapper.state_dict, wrapper.load_state_dict = loader.state_dict, loader.load_state_dict
        loader._loaderpool.tracker.policy = _Counting(wrapper)


@functools.cache
def _join(kind: type) -> None:
    intercept(kind, "__init__", _wrap)


def join() -> None:
    for known in Known.FABRIC_LOADER, Known.STANDALONE_FABRIC_LOADER:
        if (kind := known.find()) is not None:
            _join(kind)
