"""A transform that a hook has come upon. It is fused once it has given what its steps give on a real input."""

import threading
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import Compose
from torchvision.transforms.functional import pil_to_tensor

from loaderpool._errors import ignoring

from . import late, pillow
from .fused import Fused, made_up
from .steps import Parts

_CHECKS = 2
_SPARE_CUTS, _CALLS_PER_CUT = 8, 8  # cutting it anew after a change takes as long as a few calls save


def _is_label(value: Any) -> bool:
    """v2's steps hand it on as it is, if it comes after an image."""
    return value is None or type(value) in (int, float, bool, str, torch.Tensor) or isinstance(value, np.number)


class Hooked:
    hint: str | None = None  # about a call that was left to the transform
    differs = _has_seen_files = False

    def __init__(self, steps: list[Any]) -> None:
        self.fused = Fused(Compose(steps))
        self._checks = {False: _CHECKS, True: _CHECKS}  # that are still due, by whether the input is a tensor
        self._waiting: list[Any] = []
        self._calls = 0

    def parts_for(self, inputs: tuple[Any, ...], fetching_thread: int | None) -> Parts | None:
        """None leaves the call to the transform. `fetching_thread` is None if several of ours fetch."""
        value, fused, self._calls = inputs[0], self.fused, self._calls + 1
        if self.differs or fused._cuts > _SPARE_CUTS + self._calls // _CALLS_PER_CUT:
            return None
        if len(inputs) > 1 and not (isinstance(value, Image.Image | torch.Tensor) and all(map(_is_label, inputs[1:]))):
            self.hint = "A Compose runs as it is when it gets a mask or boxes too. Fusing needs the image alone"
            return None
        if (parts := fused._parts_for(value)) is None or not parts.runs:
            return None
        if self._checks[isinstance(value, torch.Tensor)] > 0:
            self._has_seen_files |= isinstance(value, Image.Image) and bool(value.info)
            # A check takes its draws back, and would take another thread's with them.
            if fetching_thread is None:
                self._waiting = self._waiting or [_specimen(value)] * _CHECKS
            elif threading.get_ident() != fetching_thread:
                self.hint = "A Compose runs as it is on a thread of your own. Use threads_per_worker instead"
            if threading.get_ident() != fetching_thread:
                return None
            self._check(_specimen(value))
        return None if self.differs else parts

    def _check(self, value: Any) -> None:
        self._checks[isinstance(value, torch.Tensor)] -= 1
        self.differs |= not self.fused._agrees(value, lambda twin: twin(value))
        if self._has_seen_files:  # from the first check on, so that the second tries it
            late.start()

    def catch_up(self) -> None:
        """Between batches, when no other thread fetches."""
        while self._waiting:
            self._check(self._waiting.pop())

    def close(self) -> None:
        late.stop()


def _specimen(value: Any) -> Any:
    """A copy to try both ways, or else something made up. A file that is damaged must fail only once, in its turn."""
    if not isinstance(value, torch.Tensor):
        with ignoring(ValueError):  # it is closed
            if pillow.is_plain(value) and late.is_loaded(value):
                return value.copy()
        return made_up()
    is_image = value.dtype is torch.uint8 and value.ndim == 3 and value.layout is torch.strided
    return value.clone() if is_image else pil_to_tensor(made_up())
