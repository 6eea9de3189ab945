"""Pinning into torch's own allocator.

Only that allocator knows when a `non_blocking=True` copy has finished with a buffer, so each batch
takes new tensors from it and we keep none.

Objects with a `pin_memory()` method are honoured, and a tensor that is twice in a batch becomes two. Without an
accelerator the loader warns and carries on.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loaderpool._errors import ignoring, warn
from loaderpool._native.leaves import copy_into, is_leaf
from loaderpool._pipeline import Stage

from . import _accelerator


class PinStage(Stage):
    """Gives what torch's loader gives. Made on the loop's thread, whose device the stages' thread takes over."""

    splits_aliases = True

    def __init__(self, index: int | None = None) -> None:
        self._device = torch.accelerator.current_device_index() if index is None else index

    def enter_thread(self) -> None:
        _limit_this_thread()
        torch.accelerator.set_device_index(self._device)

    def convert(self, part: Any) -> Any:
        if is_plain(part) and not part.is_pinned():
            broadcast = any(size > 1 and not step for size, step in zip(part.shape, part.stride()))  # torch refuses it
            if broadcast or torch.empty_like(part, device="meta").stride() == part.stride():
                return _pinned_copy(part)
        return part.pin_memory() if hasattr(part, "pin_memory") else NotImplemented


class _PinToMove(PinStage):
    """For `device`, where pinning is only a means: it refuses or loses nothing that `to` would take."""

    def convert(self, part: Any) -> Any:
        if is_plain(part):
            return _pinned_copy(part)  # of a pinned one too, which its owner may refill while it is on its way
        kind = type(part)
        if isinstance(part, torch.Tensor):
            has_own_to = kind.to is not torch.Tensor.to  # which may pass on attributes that pin_memory would drop
            return part if has_own_to and kind.pin_memory is torch.Tensor.pin_memory else _try_to_pin(part)
        if not hasattr(kind, "pin_memory") or (isinstance(part, Mapping | Sequence) and not hasattr(kind, "to")):
            return NotImplemented
        with _PinningWhatCanBe():
            return part.pin_memory()


class _PinningWhatCanBe(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _try_to_pin(args[0]) if func is torch.Tensor.pin_memory else func(*args, **kwargs or {})


def _try_to_pin(tensor: torch.Tensor) -> torch.Tensor:
    with ignoring(RuntimeError):  # for some layouts, such as a broadcast
        return tensor.pin_memory() if tensor.is_cpu else tensor
    return tensor


def is_plain(part: Any) -> bool:
    """Whether it is a tensor on the CPU that is nothing but its bytes, dtype and strides."""
    return type(part) is torch.Tensor and is_leaf(part)


def _limit_this_thread() -> None:
    """To one intra-op thread. `torch.set_num_threads` would also set the number for every thread that starts later."""
    torch.get_num_threads()  # a thread settles its number at its first call
    with ignoring(AttributeError):
        ctypes.CDLL(None).omp_set_num_threads(1)
    if torch.get_num_threads() != 1:  # a torch without OpenMP
        torch.set_num_threads(1)


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Without gaps, and with the axes in the same order in memory, as `to` has them."""
    pinned = torch.empty_like(tensor, pin_memory=True)
    # Our copy is faster than one thread of torch's, but has no more than one.
    if torch.get_num_threads() == 1 and pinned.stride() == tensor.stride():
        copy_into(pinned, tensor)
        return pinned
    return pinned.copy_(tensor)


def pinning_for(device: torch.device) -> list[Stage]:
    return [_PinToMove(_accelerator.find(device).index or 0)]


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
