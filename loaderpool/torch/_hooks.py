"""All that the core asks of torch. It reaches this module through loaderpool._bridge."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch import from_numpy, initial_seed, is_tensor
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, default_collate
from torch.utils.data._utils import worker as _worker

from loaderpool._info import WorkerInfo
from loaderpool._random import Access
from loaderpool.torch._collate import collate_contiguous, customised_types, keep_out_of_dev_shm, stack
from loaderpool.torch._tensors import describe_to_core, reduce

__all__ = [
    "collate_contiguous",
    "customised_types",
    "default_collate",
    "from_numpy",
    "initial_seed",
    "is_tensor",
    "reduce",
    "stack",
]

describe_to_core()

seed = torch.default_generator.manual_seed  # torch.manual_seed takes 200 us, to seed every backend
seed_worker = torch.manual_seed


def access(value: Any) -> Access | None:
    if not isinstance(value, torch.Generator):
        return None
    return Access(
        lambda: value.get_state().numpy().tobytes(),
        lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


GLOBAL_GENERATOR = access(torch.default_generator)


def distributed_rank() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def refuse_datapipe(dataset: Any) -> None:
    # isinstance with IterDataPipe also accepts unrelated things, through its metaclass.
    if {IterDataPipe, MapDataPipe} & set(type(dataset).__mro__):
        raise TypeError(
            "loaderpool doesn't support a DataPipe as the dataset: without torch's own sharding, each worker would "
            "repeat all its items. Use torch.utils.data.DataLoader, or an ordinary Dataset or IterableDataset."
        )


def is_dense(value: Any) -> bool:
    """For a CPU tensor of any class that `clone` copies faithfully."""
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.requires_grad)
    )


def clone(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone()
    vars(copy).update(vars(tensor))
    return copy


def enter_worker(like_stock: bool) -> None:
    torch.set_num_threads(1)
    keep_out_of_dev_shm(like_stock)


def set_worker_info(info: WorkerInfo | None, on_read: Callable[[], None] | None) -> None:
    """Hugging Face streams and WebDataset split themselves by torch's answer alone."""

    class Watched(_worker.WorkerInfo):
        def __getattribute__(self, name: str) -> Any:
            if on_read is not None and name in ("id", "seed"):
                on_read()
            return super().__getattribute__(name)

    kind = _worker.WorkerInfo if on_read is None else Watched
    _worker._worker_info = None if info is None else kind(**vars(info))
