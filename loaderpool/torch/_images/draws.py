"""The draws that torchvision makes from torch's global generator, without a new tensor for each."""

import random
import threading
from collections.abc import Callable
from typing import Any

import torch

from loaderpool._compat import load_framework
from loaderpool._native.rows import array_over


def _with_view(size: int, dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
    """Reading the view is much quicker than `item()`."""
    with torch.inference_mode(False):
        tensor = torch.empty(size, dtype=dtype, device="cpu")
    return tensor, memoryview(array_over(tensor))


class _Draws(threading.local):
    def __init__(self) -> None:
        load_framework()  # which tells the native code about tensors
        self.real, self.whole = _with_view(1, torch.float32), _with_view(1, torch.int64)
        self.pair = _with_view(2, torch.int64)


_kept = _Draws()


def uniform(low: float, high: float) -> float:
    tensor, view = _kept.real
    tensor.uniform_(low, high)
    return view[0]  # type: ignore[no-any-return]


def log_uniform(low: float, high: float) -> float:
    """torch's `exp` isn't rounded as the C library's is."""
    tensor, view = _kept.real
    tensor.uniform_(low, high).exp_()
    return view[0]  # type: ignore[no-any-return]


def below(limit: int) -> int:
    tensor, view = _kept.whole
    tensor.random_(limit)
    return view[0]  # type: ignore[no-any-return]


def two_below(limit: int) -> tuple[int, int]:
    tensor, view = _kept.pair
    tensor.random_(limit)
    return view[0], view[1]


def undo_later(python_too: bool) -> Callable[[], None]:
    """Returns a function that takes back the draws from now on."""
    state, python_state = torch.get_rng_state(), random.getstate() if python_too else None

    def undo() -> None:
        torch.set_rng_state(state)
        if python_state is not None:
            random.setstate(python_state)

    return undo
