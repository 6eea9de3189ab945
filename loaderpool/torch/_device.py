"""`device`: which parts of a batch move, and when they are safe to use."""

import copy
import functools
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loaderpool._common import ignoring, show, tree
from loaderpool._pipeline import Sent, Transfer

from . import _accelerator, _private

_WITHOUT_STREAMS = "meta", "mps"


def check_device(value: Any) -> torch.device | None:
    """Touches no accelerator. None if nothing has to move."""
    try:
        device = None if value is None else torch.device(value.__index__() if hasattr(value, "__index__") else value)
    except (RuntimeError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        reason = str(error).partition("\n")[0]
        raise kind(f"device should be what torch.device takes, but got device={show(value)}: {reason}") from None
    return None if device is None or device.type == "cpu" else device


def needs_pinning(device: torch.device | None) -> bool:
    return device is not None and device.type not in _WITHOUT_STREAMS


def make_transfer(device: torch.device) -> Transfer:
    if device.type != "meta":
        device = _accelerator.find(device)
    return _Direct(device) if device.type in _WITHOUT_STREAMS else _OnSideStream(_accelerator.Accelerator(device))


@functools.lru_cache(maxsize=64)
def _takes_non_blocking(kind: Any) -> bool:
    if kind.__name__ in ("PackedSequence", "BatchFeature"):  # which pass on all their arguments
        return True
    return inspect.isfunction(kind.to) and "non_blocking" in inspect.signature(kind.to).parameters


def _move(batch: Any, copy_tensor: Callable[[torch.Tensor], Any], ask: Callable[[Any], Any]) -> Any:
    def convert(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return copy_tensor(part)
        if callable(getattr(type(part), "to", None)):
            with ignoring(TypeError):  # some move in place, and without workers this may be the dataset's own
                part = copy.copy(part)
            return part if (moved := ask(part)) is None else moved
        return NotImplemented

    return tree.transform(batch, convert, (Mapping, Sequence))


class _Arrived(Sent):
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def receive(self) -> Any:
        return self._batch


class _Direct(Transfer):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def send(self, batch: Any) -> Sent:
        started = perf_counter()
        moved = _move(batch, lambda tensor: tensor.to(self._device), lambda part: part.to(self._device))
        self.seconds_waited += perf_counter() - started
        return _Arrived(moved)


class _Results(TorchFunctionMode):
    """Collects the tensors that an object's own `to` makes, wherever it keeps them."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        parts = result if isinstance(result, list | tuple) else [result]
        self._tensors += (part for part in parts if isinstance(part, torch.Tensor))
        return result


class _Copying(Sent):
    def __init__(self, transfer: "_OnSideStream", batch: Any, copied: Any, tensors: list[Any]) -> None:
        self._transfer, self._batch, self._copied, self._tensors = transfer, batch, copied, tensors

    def receive(self) -> Any:
        self._transfer.hand_over(self._copied, self._tensors)
        return self._batch


class _OnSideStream(Transfer):
    def __init__(self, accelerator: _accelerator.Accelerator) -> None:
        self._accelerator, self._device = accelerator, accelerator.device
        self._wanted: deque[Any] = deque(maxlen=2)  # events at which the loop's stream came to the latest batches
        self._waits: deque[tuple[Any, Any]] = deque()  # such an event, and a copy that was unfinished then

    def send(self, batch: Any) -> Sent:
        made: list[Any] = []
        objects: list[Any] = []

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            made.append(copied := self._accelerator.copy(tensor))
            return copied

        def ask(part: Any) -> Any:
            kind: Any = type(part)
            with _Results(made):
                moved = part.to(self._device, **{"non_blocking": True} if _takes_non_blocking(kind) else {})
            objects.extend([moved] if hasattr(type(moved), "record_stream") else [])
            return moved

        self._let_the_device_catch_up()
        started = perf_counter()
        moved, copied = self._accelerator.on_side_stream(
            lambda: (_move(batch, copy_tensor, ask), self._accelerator.record_event())
        )
        self.seconds_waited += perf_counter() - started
        on_device = [part for tensor in made if tensor.device == self._device for part in _private.dense_parts(tensor)]
        return _Copying(self, moved, copied, on_device + objects)

    def _let_the_device_catch_up(self) -> None:
        """A loop that only queues work would fill the device with batches that it has dropped but not yet used."""
        if len(self._wanted) == self._wanted.maxlen:
            started = perf_counter()
            self._wanted[0].synchronize()
            self.seconds_ahead += perf_counter() - started

    def hand_over(self, copied: Any, tensors: list[Any]) -> None:
        while self._waits and all(event.query() for event in self._waits[0]):
            wanted, arrived = self._waits.popleft()
            self.seconds_waited += max(0.0, wanted.elapsed_time(arrived) / 1000)
        self._wanted.append(self._accelerator.record_event())
        if not copied.query():
            self._waits.append((self._wanted[-1], copied))
        self._accelerator.hand_over(copied, tensors)
