"""Which worker this process is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from loaderpool._compat import framework


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


class NeedsWorker(BaseException):
    """No Exception, so that the dataset doesn't catch it and keep a wrong answer."""


_current: WorkerInfo | None = None
asked = False  # whether code in this worker has wanted to know
_is_pretending = False


def get_worker_info() -> WorkerInfo | None:
    """In a worker, its `id` (from 0), `num_workers`, `seed` and copy of the `dataset`. None elsewhere.

    A stream uses it to read only this worker's part, as in `paths[info.id :: info.num_workers]`.
    """
    _note_read("id")
    return _current


def _note_read(field: str) -> bool:
    """A stream can split itself by the numbers, and a worker_init_fn through the dataset. The seed is no such use."""
    global asked
    if _is_pretending and field in ("id", "seed"):
        raise NeedsWorker
    asked |= field in ("id", "num_workers", "dataset", "__reduce_ex__")
    return asked and not _is_pretending


def publish(info: WorkerInfo | None, watch_framework: bool) -> None:
    """Sets what we and the framework answer. With `watch_framework`, reading its answer counts as asking."""
    global _current
    _current = info
    framework().set_worker_info(info, _note_read if watch_framework else None)


def count_workers(count: int) -> None:
    """A stream that one worker reads alone may yet ask, and then has to take all."""
    if _current is not None and _current.num_workers != count:
        publish(replace(_current, num_workers=count), watch_framework=True)


@contextmanager
def pretending(info: WorkerInfo) -> Iterator[None]:
    """This process passes for a worker, until its code asks which one. That raises NeedsWorker."""
    global _is_pretending
    real = _current
    try:
        publish(info, watch_framework=True)
        _is_pretending = True
        yield
    finally:
        _is_pretending = False
        publish(real, watch_framework=False)
