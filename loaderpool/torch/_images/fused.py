"""A transform in which the steps that we know are fused."""

import copy
import io
import os
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import has_torch_function

from loaderpool._compat import load_framework
from loaderpool._errors import ignoring, warn
from loaderpool._native.leaves import Deferred
from loaderpool._native.pictures import Picture, Pixels
from loaderpool._random import generators

from . import draws, originals, pillow
from .pointwise import apply
from .steps import Parts, Run

_ANY_TENSOR = (torch.empty(0, device="cpu"),)


class Fused:
    """Gives what `transform` gives. With `defer`, a tensor may be a Deferred, which only the stacker understands.

    Its public attributes are the transform's, so that a program can go on changing `transforms` or `size`.
    """

    _parts: Parts | None = None
    _examined: Parts | None = None
    _trusted = True

    def __init__(self, transform: Any, defer: bool = False) -> None:
        load_framework()  # which tells the native code about tensors
        self._given, self._defer = transform, defer  # its id is some callers' key
        self._transform: Any = transform._transform if type(transform) is Fused else transform

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._transform, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name.startswith("_") else setattr(self._transform, name, value)

    def _current(self) -> Parts | None:
        """None where torch's defaults differ, a mode such as a default device is on, or a library is patched."""
        if not self._trusted or torch.get_default_dtype() is not torch.float32 or has_torch_function(_ANY_TENSOR):
            return None
        if (parts := self._parts) is not None and not parts.is_current():
            parts = None
        if parts is not None and parts is self._examined:
            return parts
        if not originals.COMMON.are_intact():  # first, since making the parts tries Pillow out
            return None
        if parts is None or not parts.methods.is_unchanged():
            parts = self._parts = Parts(self._transform)
        return parts if parts.libraries_are_intact() else None

    def examine_for_batch(self) -> None:
        """Spares the calls until the next of these the search for patches, if they run no step of the user's."""
        self._examined = None
        if (parts := self._current()) is not None and len(parts.parts) == 1 and parts.head is not None:
            self._examined = parts

    def __call__(self, image: Any, /, *others: Any) -> Any:
        if not isinstance(image, Image.Image):
            if isinstance(image, str | os.PathLike):
                with open(image, "rb") as file:
                    return self.of_file(file, *others)
            if isinstance(image, bytes | bytearray | memoryview):
                return self.of_file(io.BytesIO(image), *others)
            if callable(getattr(image, "read", None)):  # Pillow's protocol for a file
                return self.of_file(image, *others)
        if others or (parts := self._current()) is None:
            return self._transform(image, *others)
        return self._apply(parts.parts, image)

    def of_file(self, file: IO[bytes], *others: Any) -> Any:
        image: Image.Image = Image.open(file)
        if not others and (parts := self._current()) is not None and parts.head is not None:
            # torchvision decodes first, and so draws nothing for a damaged file.
            picture = pillow.from_jpeg(image, draws.undo_later(parts.draws_from_python))
            if picture is not None and parts.head.pays_for(picture, decodes=True):
                return self._from_picture(parts, parts.head, picture, image.info)
            del picture  # which holds the image
        image = image.convert("RGB")
        return self(image, *others)

    def of_array(self, array: Any) -> Any:
        """For the bytes of a grey or RGB image. NotImplemented if the dataset has to make the image itself."""
        if (parts := self._current()) is None:
            return NotImplemented
        height, width = array.shape[:2]
        picture = Picture(Pixels(array), width, height, 3 if array.ndim == 3 else 1)
        if parts.head is None or not pillow.is_within_limits(width, height):
            return self._apply(parts.parts, pillow.to_image(picture, {}))
        return self._from_picture(parts, parts.head, picture, {})

    def _from_picture(self, parts: Parts, head: Run, picture: Picture, info: dict[Any, Any]) -> Any:
        if len(parts.parts) == 1:
            return head.finish(picture, info, self._defer)
        return self._apply(parts.parts[1:], head.finish(picture, info, False))

    def _apply(self, parts: list[Any], value: Any) -> Any:
        value, last = apply(parts[:-1], value), parts[-1]
        return last(value, self._defer) if type(last) is Run else last(value)

    def runs(self) -> list[Run]:
        return [part for part in parts.parts if type(part) is Run] if (parts := self._current()) else []

    def agrees(self, image: Image.Image, load: Callable[["Fused"], Any]) -> bool:
        """Whether each run gives what its steps give. `load` must pass `image` to a Fused, in any form.

        No other step is tried, since it may have a state of its own. So a later run is tried on a stand-in.
        """
        for run in self.runs():
            if self._parts is not None and run is self._parts.head:
                twin = Fused(self._transform, self._defer)
                twin._parts = copy.copy(self._parts)
                twin._parts.parts, given, ours = [run], image, partial(load, twin)
            else:
                given = image.convert("RGB").resize((100, 90), Image.Resampling.NEAREST)
                ours = partial(run, given)
            if _outcome(partial(apply, run.steps, given)) != _outcome(ours):
                return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return checked, (self._transform,)

    def __repr__(self) -> str:
        parts = current.parts if (current := self._current()) else [self._transform]
        return f"fuse({', '.join(repr(part) if type(part) is Run else _name(part) for part in parts)})"


def _name(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _describe(value: Any) -> Any:
    value = value.make() if isinstance(value, Deferred) else value
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    data = value.as_subclass(torch.Tensor).flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return type(value), value.dtype, value.shape, value.stride(), data


def _outcome(make: Callable[[], Any]) -> Any:
    """None if the steps don't suit this image."""
    with generators.preserved(), ignoring(Exception):
        return _describe(make()), generators.fingerprint()
    return None


def _passes_trial(fused: Fused) -> bool:
    """It calls nothing that the program has patched."""
    image = Image.frombytes("RGB", (40, 30), np.random.default_rng(0).bytes(3600)).resize((333, 290))
    if not originals.jpeg_is_intact():
        return fused.agrees(image, lambda twin: twin(image))
    image.save(file := io.BytesIO(), "JPEG")
    return fused.agrees(Image.open(file).convert("RGB"), lambda twin: twin(file.getvalue()))


def checked(transform: Any) -> Fused:
    """One that has been tried on a made-up photograph, since another torchvision might draw or round otherwise."""
    fused = Fused(transform)
    with ignoring(Exception):  # such as a low limit on pixels
        fused._trusted = not fused.runs() or _passes_trial(fused)
    if not fused._trusted:
        warn(
            "fuse() gave other results than the transform itself, so the transform runs as it is. The images are "
            "right. Upgrade loaderpool, or do without fuse() to silence this."
        )
    return fused
