"""The draws that torchvision makes from torch's global generator, without a new tensor for each."""

import random
import threading
from collections.abc import Callable

import torch


class _Draws(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")
            self.pair = torch.empty(2, dtype=torch.int64, device="cpu")


_kept = _Draws()


def uniform(low: float, high: float) -> float:
    return _kept.real.uniform_(low, high).item()


def log_uniform(low: float, high: float) -> float:
    """torch's `exp` isn't rounded as the C library's is."""
    return _kept.real.uniform_(low, high).exp_().item()


def below(limit: int) -> int:
    return _kept.whole.random_(limit).item()  # type: ignore[return-value]


def two_below(limit: int) -> list[int]:
    return _kept.pair.random_(limit).tolist()


def undo_later(python_too: bool) -> Callable[[], None]:
    """Returns a function that takes back the draws from now on."""
    state, python_state = torch.get_rng_state(), random.getstate() if python_too else None

    def undo() -> None:
        torch.set_rng_state(state)
        if python_state is not None:
            random.setstate(python_state)

    return undo
