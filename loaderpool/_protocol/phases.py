"""What a worker can be doing."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from loaderpool._errors import batch_of, clean_index, show


class Phase(IntEnum):
    """The same numbers are in csrc/board.h."""

    STARTING = 0
    INIT = 1
    IDLE = 2
    FETCH = 3
    COLLATE = 4
    PICKLE = 5
    LEAVING = 6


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
