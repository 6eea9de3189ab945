"""Which worker this process is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .frameworks import framework


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_current: WorkerInfo | None = None
asked = False  # whether code in this worker has wanted to know


def get_worker_info() -> WorkerInfo | None:
    """In a worker, its `id` (from 0), `num_workers`, `seed` and copy of the `dataset`. None elsewhere.

    A stream uses it to read only this worker's part, as in `paths[info.id :: info.num_workers]`.
    """
    _note_asked()
    return _current


def _note_asked() -> None:
    global asked
    asked = True


def publish(info: WorkerInfo | None, watch_framework: bool) -> None:
    """Sets what we and the framework answer. With `watch_framework`, reading its answer counts as asking."""
    global _current
    _current = info
    framework().set_worker_info(info, _note_asked if watch_framework else None)


@contextmanager
def pretending(info: WorkerInfo) -> Iterator[None]:
    """For as long as it lasts, this process answers as that worker would, and `asked` is about the block alone."""
    global asked
    real, asked = _current, False
    try:
        publish(info, watch_framework=True)
        yield
    finally:
        publish(real, watch_framework=False)
