"""`ColorJitter`, as a change like those in `geometry`. Its result lacks the `info` that Pillow would give an image."""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance

from loaderpool._native.pictures import Picture

from . import draws, originals, pillow
from .geometry import Change, checked_range, require

_ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color


@functools.cache
def _blends_as_we_know() -> bool:
    image = Image.frombytes("RGB", (61, 50), np.random.default_rng(0).bytes(9150))

    def agrees(kind: int, factor: float) -> bool:
        (picture := Picture(*pillow.from_image(image))).enhance([(kind, factor)])
        return pillow.to_image(picture, {}).tobytes() == _ENHANCERS[kind](image).enhance(factor).tobytes()

    return all(agrees(kind, factor) for kind in range(3) for factor in (0.1, 0.7, 1.3, 1.9))


def jitter(step: Any, v2: bool) -> Change:
    require(step.hue is None and originals.COLOUR.are_intact() and _blends_as_we_know())
    settings = step.brightness, step.contrast, step.saturation
    ranges = {kind: checked_range(pair) for kind, pair in enumerate(settings) if pair is not None}

    def change(picture: Picture) -> bool:
        if picture.channels != 3:
            return False
        order, factors = torch.randperm(4).tolist(), {kind: draws.uniform(*pair) for kind, pair in ranges.items()}
        picture.enhance([(kind, factors[kind]) for kind in order if kind in factors])
        return True

    return change
