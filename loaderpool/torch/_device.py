"""`device`: which parts of a batch move, and when they are safe to use.

| Part of a batch | How it moves |
|---|---|
| A tensor on the CPU | On a side stream. With workers, a step early if the next batch is ready |
| An object of a library in `_ONLY_COPY` | With workers, likewise. Without, like any other object |
| Any other object with `to`, or a tensor on a device | In the `next()` that gives it, on the current stream |

- Without workers, `next()` waits for the copy of all but plain tensors, since the next batch may refill their buffers.
- A tensor or object that is twice in a batch becomes two.
- `inference_mode` and `no_grad` count as they are at the `next()` that gives the batch.
- At most two batches wait on the device. So in a loop that only queues work, `next()` waits for the step before last.
- A missing device raises from `iter()`, and running out of memory from `next()`, at the batch that didn't fit.
"""

import copy
import functools
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loaderpool._errors import ignoring, show
from loaderpool._objects import tree
from loaderpool._pipeline import Sent, Transfer

from . import _accelerator, _private
from ._pinning import is_plain

_WITHOUT_STREAMS = "meta", "mps"
# The libraries whose objects' `to` does nothing but copy their tensors, so that it may be called a step early.
_ONLY_COPY = "torch.nn.utils.rnn.", "transformers.", "tensordict.", "torch_geometric."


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


def make_transfer(device: torch.device, has_workers: bool) -> Transfer:
    if device.type != "meta":
        device = _accelerator.find(device)
    if device.type in _WITHOUT_STREAMS:
        return _Direct(device)
    return _OnSideStream(_accelerator.Accelerator(device), has_workers)


@functools.lru_cache(maxsize=64)
def _takes_non_blocking(kind: Any) -> bool:
    if kind.to is torch.Tensor.to:
        return True
    if kind.__name__ in ("PackedSequence", "BatchFeature"):  # which pass on all their arguments
        return True
    return inspect.isfunction(kind.to) and "non_blocking" in inspect.signature(kind.to).parameters


def _replace_movable(batch: Any, replace: Callable[[Any], Any]) -> Any:
    def convert(part: Any) -> Any:
        return replace(part) if callable(getattr(type(part), "to", None)) else NotImplemented

    return tree.transform(batch, convert, (Mapping, Sequence), apart=True)


def _move(part: Any, device: torch.device, non_blocking: bool) -> Any:
    kind: Any = type(part)
    if not isinstance(part, torch.Tensor):
        with ignoring(TypeError):  # some move in place, and without workers this may be the dataset's own
            part = copy.copy(part)
    moved = part.to(device, **{"non_blocking": True} if non_blocking and _takes_non_blocking(kind) else {})
    return part if moved is None else moved


def _only_copies(part: Any) -> bool:
    to = type(part).to
    if isinstance(part, torch.Tensor):
        return part.is_cpu and to is torch.Tensor.to
    return f"{getattr(to, '__module__', '')}.".startswith(_ONLY_COPY)


def _modes() -> tuple[bool, bool]:
    """Those that decide what kind of tensor a copy is."""
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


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
        moved = _replace_movable(batch, lambda part: _move(part, self._device, non_blocking=False))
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
    def __init__(self, transfer: "_OnSideStream", batch: Any) -> None:
        self._transfer, self.batch, self.modes = transfer, batch, _modes()
        # By a part's id: the part, which keeps that id taken, and its copy, once for each place that it has.
        self.copies: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)
        self.tensors: list[torch.Tensor] = []  # that the side stream made
        self.copied: Any = None  # the event after them

    def receive(self) -> Any:
        if self.modes == _modes():
            return self._transfer.finish(self)
        self.copies.clear()
        self.tensors.clear()
        return self._transfer.send(self.batch).receive()


class _OnSideStream(Transfer):
    """Plain copies from the CPU go on the side stream, and may start a step early.

    All else moves when its batch is due, on the loop's stream, as if the loop had called `to`: a tensor that is on a
    device, or the user's own `to`, may depend on anything that the loop has done or queued until then.
    """

    sends_ahead = True

    def __init__(self, accelerator: _accelerator.Accelerator, has_workers: bool) -> None:
        self._accelerator, self._device = accelerator, accelerator.device
        # Without workers, only plain tensors are known to be our own pinned copies. Anything else may hold a pinned
        # buffer that the next batch refills, so its copy must be over before `next()` returns.
        self._owns_all = has_workers
        self._wanted: deque[Any] = deque(maxlen=2)  # events at which the loop's stream came to the latest batches
        self._waits: deque[tuple[Any, Any]] = deque()  # such an event, and a copy that was unfinished then

    def send(self, batch: Any) -> Sent:
        sent, accelerator, parts = _Copying(self, batch), self._accelerator, []

        def note(part: Any) -> Any:
            if is_plain(part) or (self._owns_all and _only_copies(part)):
                parts.append(part)
            return part

        def start_copies() -> None:
            for part in parts:
                if isinstance(part, torch.Tensor):
                    sent.tensors.append(moved := accelerator.copy(part))
                else:
                    with _Results(sent.tensors):
                        moved = _move(part, self._device, non_blocking=True)
                sent.copies[id(part)].append((part, moved))
            sent.copied = accelerator.record_event()

        self._let_the_device_catch_up()
        started = perf_counter()
        _replace_movable(batch, note)
        accelerator.on_side_stream(start_copies)
        self.seconds_waited += perf_counter() - started
        return sent

    def finish(self, sent: _Copying) -> Any:
        def take(part: Any) -> Any:
            if copies := sent.copies[id(part)]:
                return copies.pop()[1]
            return _move(part, self._device, non_blocking=self._owns_all)

        on_device = [tensor for tensor in sent.tensors if tensor.device == self._device]
        self._hand_over(sent.copied, [part for tensor in on_device for part in _private.dense_parts(tensor)])
        started = perf_counter()
        moved = _replace_movable(sent.batch, take)
        self.seconds_waited += perf_counter() - started
        return moved

    def _let_the_device_catch_up(self) -> None:
        """A loop that only queues work would fill the device with batches that it has dropped but not yet used."""
        if len(self._wanted) == self._wanted.maxlen:
            started = perf_counter()
            self._wanted[0].synchronize()
            self.seconds_ahead += perf_counter() - started

    def _hand_over(self, copied: Any, tensors: list[Any]) -> None:
        while self._waits and all(event.query() for event in self._waits[0]):
            wanted, arrived = self._waits.popleft()
            self.seconds_waited += max(0.0, wanted.elapsed_time(arrived) / 1000)
        self._wanted.append(self._accelerator.record_event())
        if not copied.query():
            self._waits.append((self._wanted[-1], copied))
        self._accelerator.hand_over(copied, tensors)
