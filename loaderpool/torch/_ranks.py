"""What the ranks of a training framework have to do together, to save and to resume."""

import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed

from loaderpool._compat import load_framework
from loaderpool._errors import ignoring
from loaderpool._order import Checkpoint, ResumePolicy

from . import _private

_PART = 4 << 20  # the store refuses values of twice that


def rank_and_count() -> tuple[int, int]:
    return load_framework().rank_and_count()


def collect(topic: str, value: Any, seconds: float) -> list[Any]:
    """On rank 0, each rank's value, or None if that doesn't come in time. The others get their own, and never wait.

    It is no collective, which would hang before the checkpoint is written if only some ranks save, as after an error.
    """
    rank, count = rank_and_count()
    if count == 1:
        return [value]
    store, deadline = _private.default_store(), time.monotonic() + seconds
    if rank:
        data, key = pickle.dumps(value), f"loaderpool/{topic}/{rank}"
        for start in range(0, len(data), _PART):
            store.set(f"{key}/{start}", data[start : start + _PART])
        store.set(key, str(len(data)))
        return [value if each == rank else None for each in range(count)]
    values = [value, *[None] * (count - 1)]
    for other in range(1, count):
        with ignoring(RuntimeError):
            store.wait(
                [key := f"loaderpool/{topic}/{other}"], timedelta(seconds=max(deadline - time.monotonic(), 0.01))
            )
            parts = [f"{key}/{start}" for start in range(0, int(store.get(key)), _PART)]
            values[other] = pickle.loads(b"".join(map(store.get, parts)))
            for each in key, *parts:
                store.delete_key(each)
    return values


class Resuming(ResumePolicy):
    """If one rank has to start a resumed epoch anew, all do, so that they take equally many steps."""

    tolerant = True

    def __init__(self) -> None:
        self.adjust: Callable[[Checkpoint], Checkpoint] | None = None
        self.is_due = False  # on every rank, before the next first batch
        self.refused = False  # this rank's state didn't load
        self.started_anew = False

    def loading(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint if self.adjust is None else self.adjust(checkpoint)

    def agree(self, anew: frozenset[bool]) -> frozenset[bool]:
        if self.is_due:
            self.is_due, shares = False, [anew | {True} if self.refused else anew] * rank_and_count()[1]
            if len(shares) > 1:
                torch.distributed.all_gather_object(shares, shares[0])
            anew = frozenset().union(*shares)
            self.started_anew = True in anew
        return anew
