"""How messages name a value, a field, a sample, and what a worker is doing."""

import contextlib
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

from .phases import Phase

_short = reprlib.Repr()
_short.maxlist, _short.maxstring, _short.maxother = 12, 300, 100


def show(value: Any) -> str:
    return _short.repr(value)


def clean_index(key: Any) -> Any:
    """A NumPy or torch integer as a plain one; any other key as it is."""
    with contextlib.suppress(TypeError):
        return operator.index(key)
    return key


def field_name(path: Sequence[Any], root: str = "sample") -> str:
    return root + "".join(f"[{show(step)}]" for step in path[:8]) + ("..." if len(path) > 8 else "")


def activity(phase: int, indices: Sequence[Any] | None, offset: int | None) -> str:
    """What a worker is doing. `indices` are its batch's, or None for a stream."""
    if phase == Phase.STARTING:
        return "while starting"
    if phase == Phase.INIT:
        return "in worker_init_fn"
    if phase in (Phase.IDLE, Phase.LEAVING):
        return "between batches"
    if indices is not None and offset is not None:
        verb = "loading" if phase == Phase.FETCH else "collating"
        return f"while {verb} sample {show(clean_index(indices[offset]))}"
    verb = {Phase.FETCH: "loading", Phase.COLLATE: "collating", Phase.PICKLE: "pickling"}[Phase(phase)]
    return f"while {verb} {batch_of(indices)}"


def batch_of(indices: Sequence[Any] | None) -> str:
    if indices is None:
        return "a batch of its stream"
    return f"the batch of samples {show([clean_index(key) for key in indices[:13]])}"
