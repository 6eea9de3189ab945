"""The steps that make a tensor of an image and change each value by itself. Together they are one look-up table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaderpool._errors import ignoring
from loaderpool._native.pictures import Picture

from .geometry import require

_RAMP_WIDTH, _RAMP_HEIGHT = 32, 8


def apply(steps: Sequence[Any], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def check_pointwise(step: Any) -> None:
    """Raises for settings with which a value could depend on its place, or which make the step warn."""
    for numbers in getattr(step, "mean", ()), getattr(step, "std", ()):
        require(np.ndim(numbers) <= 1)
    require(isinstance(getattr(step, "dtype", torch.uint8), torch.dtype))


def ramp(channels: int) -> Image.Image:
    """An image that has every value once in each channel."""
    values = np.arange(256, dtype=np.uint8).repeat(channels).tobytes()
    return Image.frombytes("L" if channels == 1 else "RGB", (_RAMP_WIDTH, _RAMP_HEIGHT), values)


class LookUp:
    """The table is what the user's own steps make of a ramp, since each version rounds in its own way."""

    def __init__(self, steps: Sequence[Any], channels: int) -> None:
        self._model = apply(steps, ramp(channels))
        plain = self._model.as_subclass(torch.Tensor)
        require(plain.shape == (channels, _RAMP_HEIGHT, _RAMP_WIDTH) and plain.is_cpu and not plain.requires_grad)
        require(plain.itemsize <= 8)
        self.gives_floats, self.gives_bytes = plain.is_floating_point(), plain.dtype is torch.uint8
        self._table = plain.reshape(channels, 256).contiguous()
        # Each stride is a number of whole planes, whole rows or single values.
        self._strides = [(step // 256, step % 256 // _RAMP_WIDTH, step % _RAMP_WIDTH) for step in plain.stride()]
        self._latest = (0, 0), [0, 0, 0]

    @classmethod
    def of(cls, steps: Sequence[Any], channels: int) -> "LookUp | None":
        with ignoring(Exception):
            return cls(steps, channels)
        return None

    def _strides_of(self, size: tuple[int, int]) -> list[int]:
        if (latest := self._latest)[0] != size:
            width, height = size
            strides = [(planes * height + rows) * width + values for planes, rows, values in self._strides]
            latest = self._latest = size, strides
        return latest[1]

    def make(self, picture: Picture) -> Any:
        width, height = picture.size
        shape = picture.channels, height, width
        tensor = torch.empty_strided(shape, self._strides_of(picture.size), dtype=self._table.dtype)
        picture.write(tensor, self._table)
        return tensor if type(self._model) is torch.Tensor else tensor.as_subclass(type(self._model))

    def defer(self, picture: Picture) -> Any:
        return picture.defer(self._table, self._strides_of(picture.size), self._model, self.make)
