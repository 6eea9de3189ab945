"""Pinning into torch's own allocator.

Only that allocator knows when a `non_blocking=True` copy has finished with a buffer, so each batch
takes new tensors from it and we keep none.
"""

from typing import Any

import torch

from loaderpool._common import warn
from loaderpool._native.leaves import copy_into, is_leaf
from loaderpool._pipeline import Stage

from . import _accelerator


class PinStage(Stage):
    """Made on the loop's thread, whose current device the stages' thread takes over."""

    def __init__(self, index: int | None = None) -> None:
        self._device = torch.accelerator.current_device_index() if index is None else index
        torch.get_num_threads()  # a thread settles its number at its first call, and must not pick up the 1 below

    def enter_thread(self) -> None:
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(self._device)

    def convert(self, part: Any) -> Any:
        if type(part) is torch.Tensor and is_leaf(part):
            pinned = _pinned_like(part)
            copy_into(pinned, part)
            return pinned
        return part.pin_memory() if hasattr(part, "pin_memory") else NotImplemented


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    # The meta tensor has the strides that torch would keep: a dense layout's own, else C order.
    strides = torch.empty_like(tensor, device="meta").stride()
    if strides != tensor.stride():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu", pin_memory=True)


def pinning_for(device: torch.device) -> list[Stage]:
    return [PinStage(_accelerator.find(device).index or 0)]


def pinning_stages(pin_memory_device: str) -> list[Stage]:
    if pin_memory_device:
        warn("pin_memory_device is deprecated and ignored: the current accelerator is used.")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        warn(
            "'pin_memory' argument is set as true but no accelerator is found that supports it, so batches aren't "
            "pinned."
        )
        return []
    return [PinStage()]
