"""Neighbouring steps that are done at once: changes of geometry, and then perhaps those that make a tensor."""

import math
import sys
from functools import partial
from typing import Any, NoReturn

import torch
from PIL import Image

from loaderpool._compat import unhooked
from loaderpool._native.pictures import Picture

from . import geometry, late, originals, pillow
from .geometry import Change
from .pillow import Source
from .pointwise import LookUp, apply

SMALL_IMAGE = 128 * 128  # up to here, torchvision's time goes to its calls more than to the pixels


class Run:
    """For PIL images. `changes` stand for the first of the `steps`, and the rest make a tensor."""

    libraries: tuple[Any, ...] = ()  # whose functions it stands in for, besides those that its steps' classes call
    served = missed = 0  # calls that were fused, and those whose input wasn't fit for that
    misfit = ""  # the latest such input, in words

    def __init__(self, steps: list[Any], changes: list[Change]) -> None:
        self.steps, self.changes, self.tail = steps, changes, steps[len(changes) :]
        self.names = [type(step).__name__ for step in steps]
        self._resizes, self._crops = (any(word in name for name in self.names) for word in ("Resize", "Crop"))
        self._look_ups: dict[Any, LookUp | None] = {}

    def unfused(self, value: Any) -> Any:
        return apply(self.steps, value)

    def example(self, image: Image.Image) -> Any:
        """The image, in the form that this run expects."""
        return image

    def _look_up(self, channels: int) -> LookUp | None:
        if channels not in self._look_ups:
            self._look_ups[channels] = LookUp.of(self.tail, channels) if self.tail else None
        return self._look_ups[channels]

    def pays_for(self, source: Source, decodes: bool) -> bool:
        """Pillow crops, flips and copies a large image in less time than it takes to get at its pixels."""
        if self._resizes or math.prod(source[1:3]) <= SMALL_IMAGE or (decodes and self._crops):
            return True
        return source.channels == 3 and (look_up := self._look_up(3)) is not None and look_up.gives_floats

    def __call__(self, value: Any, defer: bool = False) -> Any:
        if not (pillow.is_plain(value) and self._loads(value)):
            self.missed += 1
            self.misfit = f"{value.mode} images" if isinstance(value, Image.Image) else f"such a {type(value).__name__}"
            return self.unfused(value)
        source = (undecoded := late.source_of(value)) or pillow.from_image(value)
        if not self.pays_for(source, decodes=undecoded is not None):
            return self.unfused(value)
        return self.finish(source, value.info, defer, value)

    def _loads(self, image: Any) -> bool:
        """Whether that keeps its mode. A damaged file fails in the step that needs it, after that step's draws."""
        mode = image.mode
        try:
            image.load()
        except Exception as error:
            image.load = partial(_fail, error)
            try:
                self.unfused(image)
            finally:
                del image.load
            raise
        return bool(image.mode == mode)

    def finish(self, source: Source, info: dict[Any, Any], defer: bool, original: Any = None) -> Any:
        """`original` is the image or tensor that has the source's pixels. The program may change it later."""
        picture = Picture(*source)
        done, self.served = 0, self.served + 1
        for change in self.changes:
            if not change(picture):
                break
            done += 1
        else:
            look_up = self._look_ups.get(source.channels) or self._look_up(source.channels)
            # torch's strides for an axis of length 1 follow rules of their own.
            if look_up is not None and 1 not in picture.size:
                return written(look_up, picture, defer, original)
        image = pillow.to_image(picture, info) if picture.changed or original is None else original
        return apply(self.steps[done:], image)

    def __repr__(self) -> str:
        return f"[{' + '.join(self.names)}]"


def _fail(error: Exception) -> NoReturn:
    raise error


def written(look_up: LookUp, picture: Picture, defer: bool, original: Any) -> Any:
    if not defer:
        return look_up.make(picture)
    if original is not None:
        picture.flatten()
    return look_up.defer(picture)


class Preset(Run):
    """The ready-made transform of a classifier's weights."""

    libraries = (originals.PRESETS,)

    def __init__(self, preset: Any) -> None:
        resize = _Settings(size=preset.resize_size, interpolation=preset.interpolation, antialias=preset.antialias)
        functional, (side,) = sys.modules["torchvision.transforms.functional"], preset.crop_size
        steps = [
            partial(functional.resize, **vars(resize)),
            partial(functional.center_crop, output_size=preset.crop_size),
            functional.pil_to_tensor,
            partial(functional.convert_image_dtype, dtype=torch.float32),
            partial(functional.normalize, mean=preset.mean, std=preset.std),
        ]
        crop = _Settings(size=(side, side))
        super().__init__(steps, [geometry.resize(resize, False), geometry.center_crop(crop, False)])
        self.names, self._resizes, self._preset = [type(preset).__name__], True, preset

    def unfused(self, value: Any) -> Any:
        return unhooked(type(self._preset).forward)(self._preset, value)


class _Settings:
    max_size = None

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)
