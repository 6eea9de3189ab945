"""The steps that crop, resize, pad and flip. Each makes the draws that its original makes, in the same order.

A maker reads a step's settings, and raises for any that it doesn't know. What it returns changes a picture. That may
decline by returning False, before it has drawn or changed anything, and the original step then runs.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderpool._native.pictures import Picture
from loaderpool.torch import _private

from . import draws
from .pillow import BICUBIC, BILINEAR, Size, is_within_limits, resize_order

Change = Callable[[Picture], bool]
Box = tuple[int, int, int, int]  # left, top, width and height

_FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC, BILINEAR: BILINEAR, BICUBIC: BICUBIC}
_MIRRORS = "reflect", "symmetric"
_BLACK = bytes(3)


def require(condition: object) -> None:
    if not condition:
        raise ValueError("a setting that can't be fused")


def _whole_numbers(value: Any, *lengths: int, least: int = 1) -> list[int]:
    numbers = list(value) if type(value) in (list, tuple) else [value]
    if least and len(numbers) == 2:
        numbers = [int(number) if type(number) is np.int64 else number for number in numbers]
    require(len(numbers) in lengths and all(type(number) is int and number >= least for number in numbers))
    return numbers


def _size(step: Any) -> Size:
    require(type(step.size) in (list, tuple))
    height, width = _whole_numbers(step.size, 2)
    require(is_within_limits(width, height))
    return width, height


def checked_range(pair: Any) -> tuple[float, float]:
    low, high = pair
    require(type(low) in (int, float) and type(high) in (int, float) and 0 <= low <= high < 1e6)
    return low, high


def _resizer(step: Any, interpolation: Any, takes_names: bool) -> Callable[[Picture, int, int], None]:
    """torchvision warns that Pillow can't do without antialiasing."""
    order, filter_ = resize_order(), _FILTERS[getattr(interpolation, "value", interpolation)]
    require(getattr(step, "antialias", True) is not False and (takes_names or not isinstance(interpolation, str)))
    if order is None:
        raise ValueError("this Pillow resizes in a way of its own")
    return lambda picture, width, height: picture.resize(width, height, filter_, order(*picture.size, width, height))


def resize(step: Any, v2: bool) -> Change:
    resize_to, size, longest = _resizer(step, step.interpolation, v2), _whole_numbers(step.size, 1, 2), step.max_size
    require(longest is None or (type(longest) is int and len(size) == 1 and longest > size[0]))

    def change(picture: Picture) -> bool:
        width, height = picture.size
        if len(size) == 2:
            height, width = size
        else:
            short, long = size[0], int(size[0] * max(width, height) / min(width, height))
            if longest is not None and long > longest:
                short, long = int(longest * short / long), longest
            width, height = (short, long) if width <= height else (long, short)
        if fits := is_within_limits(width, height):
            resize_to(picture, width, height)
        return fits

    return change


def _central_box(width: int, height: int, ratio: tuple[float, float]) -> Box:
    """What a random crop falls back on: the largest with a ratio in the range."""
    new_width = round(height * ratio[1]) if width / height > ratio[1] else width
    new_height = round(width / ratio[0]) if width / height < ratio[0] else height
    return (width - new_width) // 2, (height - new_height) // 2, new_width, new_height


def _random_resized_crop(step: Any, draw_box: Callable[[int, int], Box | None], resizer: Callable[[], Any]) -> Change:
    size, ratio = _size(step), checked_range(step.ratio)
    require(ratio[0] > 0)

    def change(picture: Picture) -> bool:
        width, height = picture.size
        central = _central_box(width, height, ratio)
        if not (central[2] and central[3]):
            return False
        picture.crop(*(draw_box(width, height) or central))
        resizer()(picture, *size)
        return True

    return change


def random_resized_crop(step: Any, v2: bool) -> Change:
    scale, resize_to = checked_range(step.scale), _resizer(step, step.interpolation, v2)
    log_ratio = (_private.log_ratio(step) if v2 else torch.tensor(step.ratio).log()).tolist()

    def draw_box(width: int, height: int) -> Box | None:
        for _ in range(10):
            area, ratio = width * height * draws.uniform(*scale), draws.log_uniform(*log_ratio)
            new_width, new_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < new_width <= width and 0 < new_height <= height:
                top = draws.below(height - new_height + 1)
                return draws.below(width - new_width + 1), top, new_width, new_height
        return None

    return _random_resized_crop(step, draw_box, lambda: resize_to)


def timm_random_resized_crop(step: Any, v2: bool) -> Change:
    """It draws from `random`, and may choose its filter."""
    scale, ratios, chooses = (
        checked_range(step.scale),
        checked_range(step.ratio),
        isinstance(step.interpolation, list | tuple),
    )
    resizers = [_resizer(step, each, False) for each in (step.interpolation if chooses else [step.interpolation])]
    log_ratio = math.log(ratios[0]), math.log(ratios[1])

    def draw_box(width: int, height: int) -> Box | None:
        for _ in range(10):
            area, ratio = random.uniform(*scale) * (width * height), math.exp(random.uniform(*log_ratio))
            new_width, new_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if new_width <= width and new_height <= height:
                top = random.randint(0, height - new_height)
                return random.randint(0, width - new_width), top, new_width, new_height
        return None

    change = _random_resized_crop(step, draw_box, lambda: random.choice(resizers) if chooses else resizers[0])
    # Unlike torchvision's, it accepts a crop of no pixels.
    least_share = scale[0] * min(ratios[0], 1 / ratios[1])
    return lambda picture: math.prod(picture.size) * least_share >= 1 and change(picture)


def center_crop(step: Any, v2: bool) -> Change:
    new_width, new_height = _size(step)

    def change(picture: Picture) -> bool:
        width, height = picture.size
        across, down = max(new_width - width, 0), max(new_height - height, 0)
        if across or down:
            if not is_within_limits(width + across, height + down):
                return False
            picture.pad(across // 2, down // 2, across - across // 2, down - down // 2, "constant", _BLACK)
        left, top = round((width + across - new_width) / 2), round((height + down - new_height) / 2)
        picture.crop(left, top, new_width, new_height)
        return True

    return change


def _padding(step: Any, v2: bool) -> list[int]:
    """Left, top, right and bottom. v2's RandomCrop keeps them in another order."""
    sides = _whole_numbers(0 if step.padding is None else step.padding, 1, 2, 4, least=0)
    sides *= 4 // len(sides)
    return [sides[0], sides[2], sides[1], sides[3]] if v2 else sides


def _padder(step: Any, v2: bool) -> Callable[[Picture, int, int, int, int], bool]:
    """It takes the left, top, right and bottom, and may decline."""
    mode, colour = step.padding_mode, _private.fill(step) if v2 else step.fill
    colour = list(colour) if type(colour) in (list, tuple) else [colour or 0]
    require(mode in ("constant", "edge", *_MIRRORS) and len(colour) in (1, 3))
    require(all(type(part) in (int, float) for part in colour))
    fill = bytes(map(int, colour)) * (3 // len(colour))

    def pad_by(picture: Picture, left: int, top: int, right: int, bottom: int) -> bool:
        width, height = picture.size
        if len(colour) > picture.channels or not is_within_limits(width + left + right, height + top + bottom):
            return False
        if mode in _MIRRORS and (max(left, right) >= width or max(top, bottom) >= height):
            return False
        picture.pad(left, top, right, bottom, mode, fill)
        return True

    return pad_by


def pad(step: Any, v2: bool) -> Change:
    pad_by, sides = _padder(step, v2), _padding(step, False)
    require(any(sides))
    return lambda picture: pad_by(picture, *sides)


def random_crop(step: Any, v2: bool) -> Change:
    (new_width, new_height), padding, pad_by = _size(step), _padding(step, v2), _padder(step, v2)
    grows, mirrors = step.pad_if_needed, step.padding_mode in _MIRRORS
    pads = any(padding) or (step.padding is not None and not v2)

    def change(picture: Picture) -> bool:
        width, height = picture.size
        left, top, right, bottom = padding
        across, down = new_width - width - left - right, new_height - height - top - bottom
        if short := across > 0 or down > 0:
            if mirrors or not grows:  # v1 would mirror what it has already mirrored
                return False
            across, down = max(across, 0), max(down, 0)
            left, top, right, bottom = left + across, top + down, right + across, bottom + down
        if pads or short:
            if not pad_by(picture, left, top, right, bottom):
                return False
            width, height = picture.size
        across, down = width - new_width, height - new_height
        # v1 draws for both axes if either has room.
        if down and down == across:
            top, left = draws.two_below(down + 1)
        else:
            top = draws.below(down + 1) if down or (across and not v2) else 0
            left = draws.below(across + 1) if across or (down and not v2) else 0
        if across or down or not v2:
            picture.crop(left, top, new_width, new_height)
        return True

    return change


def _flip(step: Any, vertically: bool) -> Change:
    require(type(step.p) in (int, float) and 0 <= step.p <= 1)
    chance = float(np.float32(step.p))  # torch compares in the tensor's type

    def change(picture: Picture) -> bool:
        if draws.uniform(0, 1) < chance:
            picture.flip(vertically)
        return True

    return change


def horizontal_flip(step: Any, v2: bool) -> Change:
    return _flip(step, False)


def vertical_flip(step: Any, v2: bool) -> Change:
    return _flip(step, True)
