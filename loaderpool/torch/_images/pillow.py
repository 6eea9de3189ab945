"""The installed Pillow: pictures from its images and files, and how it resizes."""

import functools
import io
import os
from collections.abc import Callable
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from loaderpool._errors import raise_if_from_handler
from loaderpool._native.pictures import LONGEST_SIDE, JpegLibrary, Picture, Pixels, exported_pixels

from . import originals

Size = tuple[int, int]  # width and height
BILINEAR, BICUBIC = int(Image.Resampling.BILINEAR), int(Image.Resampling.BICUBIC)

_STRIP_PIXELS = 1 << 19
_READ_BYTES = 1 << 16
FILES = io.BufferedReader, io.BytesIO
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


class Source(NamedTuple):
    """What a Picture is made of."""

    pixels: Pixels | Callable[[int, int, int, int], Pixels]
    width: int
    height: int
    channels: int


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
        picture = Picture(functools.partial(read, image), *image.size, 3)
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


def _memory_of(image: Image.Image) -> Pixels | None:
    """Pillow exports it from 11.2 on, unless the image is so large that it lies in several blocks.

    A grey image may borrow its memory from an array or a file. Some releases crash on exporting that, so it is copied.
    """
    core: Any = image.im
    if not hasattr(core, "__arrow_c_array__"):
        return None
    try:
        is_grey = image.mode == "L"
        return exported_pixels((core.copy() if is_grey else core).__arrow_c_array__(), *image.size, is_grey)
    except ValueError as error:
        raise_if_from_handler(error)
        return None


def read(image: Image.Image, left: int, top: int, width: int, height: int) -> Pixels:
    """In place, or else strip by strip, since on its way out Pillow copies it three times."""
    if (memory := _memory_of(image)) is not None:
        return memory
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


def is_plain(image: Any) -> bool:
    """Whether it is a grey or RGB image that is Pillow's in every way."""
    if not (isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.")):
        return False
    return image.mode in _CHANNELS and is_within_limits(*image.size) and _has_pillows_methods(image)


def from_image(image: Image.Image) -> Source:
    """For a plain one that has been loaded."""
    return Source(functools.partial(read, image), *image.size, _CHANNELS[image.mode])


def is_unread_jpeg(image: Any) -> bool:
    """Whether our decoding can stand in for Pillow's. Another plugin may have opened it, and asked for a draft."""
    if type(image) is not JpegImagePlugin.JpegImageFile or image.fp is None or image.decoderconfig:
        return False
    is_whole = image.tile == [("jpeg", (0, 0, *image.size), 0, (image.mode, ""))]
    return is_whole and bool(jpeg_library()) and is_plain(image) and originals.jpeg_is_intact()


def from_jpeg(image: Any, on_failure: Callable[[], object]) -> Source:
    """For an unread JPEG that is to be RGB. Only what is needed of it will be decoded."""

    def decode(*box: int) -> Pixels:
        try:
            return jpeg_library().decode(read_all(file), image.size, *box) or read(image.convert("RGB"), *box)
        except BaseException:
            on_failure()
            raise

    file = image.fp
    return Source(decode, image.width, image.height, 3)


def read_all(file: IO[bytes]) -> bytes:
    """Pillow always passes a size, so a file-like object may need one."""
    file.seek(0)
    return file.read() if type(file) in FILES else b"".join(iter(lambda: file.read(_READ_BYTES) or b"", b""))


def to_image(picture: Picture, info: dict[Any, Any]) -> Image.Image:
    image = Image.new("L" if picture.channels == 1 else "RGB", picture.size, None)
    if picture.channels == 3 and (memory := _memory_of(image)) is not None:
        picture.pack(memory)
    else:
        array = np.empty((image.height, image.width, picture.channels), np.uint8)
        picture.write(array.transpose(2, 0, 1))
        image.frombytes(array.data)
    image.info = {} if picture.padded else info.copy()
    return image
