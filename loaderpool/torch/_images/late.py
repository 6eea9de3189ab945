"""Decoding a JPEG only when its pixels are needed, so that a fused crop decodes only its part. For workers only.

This stands behind `Image.im`, through which all of Pillow reaches an image's pixels, and is the one file that knows
Pillow's private attributes. Only a file whose decoding can't fail is put off, so errors are raised where they were.

It takes Pillow 11 or later, linked to a shared libjpeg-turbo. If most files turn out to be needed whole, as for several
crops of each, the worker decodes at once again. A patched `Image.open` or JPEG plugin leaves the decoding to Pillow.
"""

import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from loaderpool._compat import hook
from loaderpool._errors import ignoring
from loaderpool._native.pictures import Pixels

from . import originals, pillow

_TRIED = 8  # files, before it counts how many of them were needed whole


class Tally:
    """Putting a file off costs a little, so that stops if most are then decoded whole."""

    put_off = whole = 0

    def pays(self) -> bool:
        return self.put_off < _TRIED or 2 * self.whole < self.put_off


_tally: Tally | None = None  # None while nothing is to be put off


class _File:
    """An image and its copies share it."""

    def __init__(self, data: bytes, size: pillow.Size, tally: Tally) -> None:
        self._data, self.size, self._tally = data, size, tally
        self._was_read = False
        tally.put_off += 1

    @functools.cached_property
    def whole(self) -> Image.Image:
        """It calls nothing that the program may have patched since it loaded the image."""
        image: Any = object.__new__(Image.Image)
        image._im, image._mode, image._size = _core.new("RGB", self.size), "RGB", self.size
        image.palette, image.info, image._readonly = None, {}, 0
        decoder = _decoder("RGB", "RGB", "")
        try:
            decoder.setimage(image._im, (0, 0, *self.size))
            consumed, code = decoder.decode(self._data)
        finally:
            decoder.cleanup()
        if consumed >= 0 or code < 0:  # the file is sound, so only memory can have been short
            raise OSError(f"decoder error {code}")
        self._tally.whole += 1
        return image  # type: ignore[no-any-return]

    def read(self, *box: int) -> Pixels:
        """Several crops of one image are quicker from the whole."""
        is_first, self._was_read = not (self._was_read or "whole" in vars(self)), True
        return (is_first and pillow.jpeg_library().decode(self._data, self.size, *box)) or pillow.read(self.whole, *box)


class _Late:
    """Stands where Pillow keeps one image's pixels, and for what `load` returns to get at them."""

    readonly, mode = 0, "RGB"

    def __init__(self, file: _File) -> None:
        self.file, self.size = file, file.size

    @functools.cached_property
    def real(self) -> Any:
        return self.file.whole.im.copy()

    def __getitem__(self, place: Any) -> Any:
        return self.real.pixel_access(0)[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self.real.pixel_access(0)[place] = colour


_core: Any = vars(Image)["core"]
_decoder = _core.jpeg_decoder


def _file_of(image: Any) -> _File | None:
    """If nothing has touched its pixels yet."""
    late = image.__dict__.get("_im")
    is_late = type(late) is _Late and "real" not in vars(late) and (image.mode, image.size) == ("RGB", late.size)
    return late.file if is_late else None


def is_loaded(image: Image.Image) -> bool:
    """Before Pillow 11, the pixels were in `im` itself."""
    return vars(image).get("_im", vars(image).get("im")) is not None


def source_of(image: Image.Image) -> pillow.Source | None:
    return None if (file := _file_of(image)) is None else pillow.Source(file.read, *file.size, 3)


def _put_off(image: Any, tally: Tally) -> None:
    """Leaves the image as loading would."""
    file = image.fp
    if type(file) not in pillow.FILES or file.closed or image.mode != "RGB" or "progressive" in image.info:
        return
    if not (image._im is None and pillow.is_unread_jpeg(image) and originals.COMMON.are_intact()):
        return
    if pillow.jpeg_library().is_sound(data := pillow.read_all(file), image.size):
        image._im, image.map, image.tile, image.readonly = _Late(_File(data, image.size, tally)), None, [], 0
        if image._exclusive_fp:
            file.close()
        image.fp = None


def _load_file(original: Callable[[Any], Any]) -> Any:
    def load(self: Any) -> Any:
        if (tally := _tally) is not None and self.tile and tally.pays():
            _put_off(self, tally)
        return original(self)

    return load


def _load(original: Callable[[Any], Any]) -> Any:
    def load(self: Any) -> Any:
        return original(self) if _file_of(self) is None else self._im

    return load


def _copy(original: Callable[[Any], Any]) -> Any:
    def copy(self: Any) -> Any:
        file = _file_of(self)
        return original(self) if file is None else self._new(_Late(file))

    return copy


def _im(original: Any) -> property:
    def im(self: Any) -> Any:
        if type(core := original.fget(self)) is _Late:
            core = self._im = core.real
        return core

    return property(im, original.fset)


def _observed(file: bytes) -> list[Any]:
    """What a program may see of an image."""
    (image := Image.open(io.BytesIO(file))).load()
    copies = [image.convert("RGB"), image.copy(), image.copy()]
    seen: list[Any] = [sorted(vars(each)) for each in (image, *copies)]
    access: Any = copies[0].load()
    access[1, 2] = access[3, 4]
    copies[1].paste(9, (0, 0, 5, 5))
    copies[2].thumbnail((9, 9))
    return seen + [(type(each), each.size, each.info, each.readonly, each.tobytes()) for each in (image, *copies)]


@functools.cache
def _install() -> bool:
    """Whether the installed Pillow behaves with the hooks as it does without."""
    global _tally
    if type(vars(Image.Image).get("im")) is not property:  # before Pillow 11
        return False
    try:
        with ignoring(Exception):
            Image.frombytes("RGB", (40, 30), np.random.default_rng(0).bytes(3600)).save(file := io.BytesIO(), "JPEG")
            expected = _observed(file.getvalue())
            hook(Image.Image, "im", _im)
            hook(Image.Image, "load", _load)
            hook(Image.Image, "copy", _copy)
            hook(ImageFile.ImageFile, "load", _load_file)
            tally = _tally = Tally()
            return _observed(file.getvalue()) == expected and tally.put_off == 1
        return False
    finally:
        _tally = None


def start() -> None:
    global _tally
    if _tally is None and originals.COMMON.are_intact() and originals.jpeg_is_intact() and _install():
        _tally = Tally()


def stop() -> None:
    global _tally
    _tally = None
