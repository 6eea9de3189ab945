"""Which worker this process is."""

from dataclasses import dataclass
from typing import Any

from loaderpool import _bridge


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_current: WorkerInfo | None = None
_asked = False


def get_worker_info() -> WorkerInfo | None:
    """In a worker, its `id`, `num_workers`, `seed` and `dataset`. None elsewhere."""
    note_asked()
    return _current


def note_asked() -> None:
    global _asked
    _asked = True


def was_asked() -> bool:
    return _asked


def forget_asked() -> None:
    global _asked
    _asked = False


def publish(info: WorkerInfo | None, watch_torch: bool) -> None:
    """Sets what we and torch answer. With `watch_torch`, reading torch's answer counts as asking."""
    global _current
    _current = info
    if torch := _bridge.hooks():
        torch.set_worker_info(info, note_asked if watch_torch else None)
