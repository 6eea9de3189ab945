"""The installed Pillow: pictures from its images and files, and how it resizes."""

import functools
import io
import os
from collections.abc import Callable
from operator import attrgetter
from typing import IO, Any

import numpy as np
from PIL import Image, JpegImagePlugin

from loaderpool._native.pictures import LONGEST_SIDE, JpegLibrary, Picture, Pixels

from . import originals

Size = tuple[int, int]  # width and height
BILINEAR, BICUBIC = int(Image.Resampling.BILINEAR), int(Image.Resampling.BICUBIC)

_STRIP_PIXELS = 1 << 19
_READ_BYTES = 1 << 16
_FILES = io.BufferedReader, io.BytesIO
_CHANNELS = {"L": 1, "RGB": 3}
_methods_of = attrgetter(*originals.IMAGE_METHODS)
# Whether the height is resized before the width, from the old size and the new. It depends on Pillow's version.
_ORDERS: list[Callable[[int, int, int, int], bool]] = [
    lambda width, height, new_width, new_height: height > new_height and height - new_height > 2 * (width - new_width),
    lambda width, height, new_width, new_height: height > new_height and height > 100 * width,
    lambda width, height, new_width, new_height: False,
]
# Sizes on either side of each of those conditions.
_TRIALS = [(20, 30, 15, 20), (20, 31, 15, 20), (9, 12, 17, 11), (9, 12, 17, 19), (3, 300, 5, 9), (3, 301, 5, 9)]


def is_within_limits(width: int, height: int) -> bool:
    """Beyond them, Pillow warns, raises or rounds, and is left to do so itself."""
    most = Image.MAX_IMAGE_PIXELS
    return 0 < width < LONGEST_SIDE and 0 < height < LONGEST_SIDE and (most is None or width * height <= most)


@functools.cache
def resize_order() -> Callable[[int, int, int, int], bool] | None:
    """None if this Pillow's resizing gives other bits than ours, as Pillow-SIMD's does."""
    noise = np.random.default_rng(0).bytes(3 * 3 * 301)

    def agrees(order: Callable[..., bool], sizes: tuple[int, ...], filter_: int) -> bool:
        image = Image.frombytes("RGB", (sizes[0], sizes[1]), noise)
        picture = Picture(functools.partial(_read, image), *image.size, 3)
        picture.resize(sizes[2], sizes[3], filter_, order(*sizes))
        return to_image(picture, {}).tobytes() == image.resize((sizes[2], sizes[3]), filter_).tobytes()

    trials = [(sizes, filter_) for sizes in _TRIALS for filter_ in (BILINEAR, BICUBIC)]
    return next((order for order in _ORDERS if all(agrees(order, *trial) for trial in trials)), None)


@functools.cache
def jpeg_library() -> JpegLibrary:
    return JpegLibrary(os.fsencode(getattr(vars(Image)["core"], "__file__", "")))


def _bytes_of(image: Image.Image, left: int, top: int, width: int, height: int) -> Any:
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    if image.mode == "L":
        return np.ndarray((height, width), np.uint8, image.tobytes())
    return np.ndarray((height, width, 4), np.uint8, image.tobytes("raw", "RGBX"))


def _read(image: Image.Image, left: int, top: int, width: int, height: int) -> Pixels:
    """A large part goes strip by strip, since on its way out Pillow copies it three times."""
    rows = max(1, _STRIP_PIXELS // width)
    if height <= rows:
        return Pixels(_bytes_of(image, left, top, width, height), left, top)
    array = np.empty((height, width) if image.mode == "L" else (height, width, 4), np.uint8)
    for row in range(0, height, rows):
        array[row : row + rows] = _bytes_of(image, left, top + row, width, min(rows, height - row))
    return Pixels(array, left, top)


def _has_pillows_methods(image: Image.Image) -> bool:
    inherits = type(image) is Image.Image or _methods_of(type(image)) == _methods_of(Image.Image)
    return inherits and originals.IMAGE_METHODS.isdisjoint(vars(image))


def from_image(image: Any) -> Picture | None:
    """None for anything but a plain grey or RGB image."""
    if not (isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.")):
        return None
    if image.mode not in _CHANNELS or not (is_within_limits(*image.size) and _has_pillows_methods(image)):
        return None
    image.load()
    return Picture(functools.partial(_read, image), *image.size, _CHANNELS[image.mode])


def from_jpeg(image: Image.Image, on_failure: Callable[[], object]) -> Picture | None:
    """For an image that has just been opened, and is to be RGB. Only what is needed of it will be decoded."""
    if type(image) is not JpegImagePlugin.JpegImageFile or image.mode not in _CHANNELS:
        return None
    if not (jpeg_library() and is_within_limits(*image.size) and originals.jpeg_is_intact()):
        return None
    # Another plugin may have opened it, and asked for a draft or loaded it.
    whole = [("jpeg", (0, 0, *image.size), 0, (image.mode, ""))]
    if (file := image.fp) is None or image.tile != whole or image.decoderconfig or not _has_pillows_methods(image):
        return None

    def read(*box: int) -> Pixels:
        try:
            return jpeg_library().decode(_read_all(file), image.size, *box) or _read(image.convert("RGB"), *box)
        except BaseException:
            on_failure()
            raise

    return Picture(read, *image.size, 3)


def _read_all(file: IO[bytes]) -> bytes:
    """Pillow always passes a size, so a file-like object may need one."""
    file.seek(0)
    return file.read() if type(file) in _FILES else b"".join(iter(lambda: file.read(_READ_BYTES) or b"", b""))


def to_image(picture: Picture, info: dict[Any, Any]) -> Image.Image:
    width, height = picture.size
    array = np.empty((height, width, picture.channels), np.uint8)
    picture.write(array.transpose(2, 0, 1))
    image = Image.frombytes("L" if picture.channels == 1 else "RGB", picture.size, array.data)
    image.info = {} if picture.padded else info.copy()
    return image
