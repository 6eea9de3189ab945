"""Pinning into torch's own allocator.

Only that allocator knows when a `non_blocking=True` copy has finished with a buffer, so each batch
takes new tensors from it and we keep none.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loaderpool._native.leaves import copy_into, is_leaf


class TorchPinner:
    def __init__(self, empty_like: Callable[[torch.Tensor], torch.Tensor], enter_thread: Callable[[], None]) -> None:
        self._empty_like = empty_like
        self._enter_thread = enter_thread

    def enter_thread(self) -> None:
        self._enter_thread()

    def start_batch(self) -> None:
        pass

    def pin(self, value: Any) -> Any:
        if type(value) is torch.Tensor and is_leaf(value):
            pinned = self._empty_like(value)
            copy_into(pinned, value)
            return pinned
        return value.pin_memory() if hasattr(value, "pin_memory") else NotImplemented


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    # The meta tensor has the strides that torch would keep: a dense layout's own, else C order.
    strides = torch.empty_like(tensor, device="meta").stride()
    if strides != tensor.stride():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu", pin_memory=True)


def make_pinner(pin_memory_device: str) -> TorchPinner | None:
    """Called on the loop's thread, whose current device the pinning thread takes over."""
    if pin_memory_device:
        warnings.warn("pin_memory_device is deprecated and ignored: the current accelerator is used.", stacklevel=7)
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found that supports it, so batches aren't "
            "pinned.",
            stacklevel=7,
        )
        return None
    return TorchPinner(
        _pinned_like, partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
    )
