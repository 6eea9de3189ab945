"""Every call into an accelerator that `device` makes, through torch's device-neutral streams and events."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from loaderpool._native.process import uninterrupted


def find(device: torch.device) -> torch.device:
    """With its index. Raises if it isn't there."""
    present = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    count = torch.accelerator.device_count() if present is not None and present.type == device.type else 0
    if (device.index or 0) >= count:
        raise RuntimeError(
            f"device={str(device)!r} isn't there: this process sees {count} {device.type} devices. Choose another, or "
            "leave device out."
        )
    return device if device.index is not None else torch.device(device.type, torch.accelerator.current_device_index())


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for the whole process: torch reuses freed memory only on the stream that it was taken for."""
    return torch.Stream(device)


class Accelerator:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = _side_stream(device)

    def on_side_stream(self, action: Callable[[], Any]) -> Any:
        """Ctrl-C waits, since it could leave the user's thread on our stream."""
        index, usual = torch.accelerator.current_device_index(), torch.accelerator.current_stream(self.device)

        def run() -> Any:
            try:
                torch.accelerator.set_stream(self._side)  # which also sets the device
                return action()
            finally:
                torch.accelerator.set_stream(usual)
                if index != self.device.index:
                    torch.accelerator.set_device_index(index)

        return uninterrupted(run)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True)

    def record_event(self) -> Any:
        """On the current stream. It has `query`, `synchronize` and `elapsed_time`."""
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    def hand_over(self, copied: Any, tensors: list[Any]) -> None:
        """The current stream waits for the event, and the tensors' memory isn't reused before that stream is done."""
        stream = torch.accelerator.current_stream(self.device)
        stream.wait_event(copied)
        for tensor in tensors:
            tensor.record_stream(stream)
