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
from .runs import Run
from .steps import Parts, name_of

_ANY_TENSOR = (torch.empty(0, device="cpu"),)


class Fused:
    """Gives what `transform` gives. With `defer`, a tensor may be a Deferred, which only the stacker understands.

    Its public attributes are the transform's, so that a program can go on changing `transforms` or `size`.
    """

    _examined: Parts | None = None
    _trusted = True
    _cuts = 0  # how often it has been cut into parts

    def __init__(self, transform: Any, defer: bool = False) -> None:
        load_framework()  # which tells the native code about tensors
        self._parts: dict[bool, Parts] = {}  # by whether they are for tensors
        self._given, self._defer = transform, defer  # its id is some callers' key
        self._transform: Any = transform._transform if type(transform) is Fused else transform

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._transform, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name.startswith("_") else setattr(self._transform, name, value)

    def _current(self, on_tensors: bool = False) -> Parts | None:
        """None where torch's defaults differ, a mode such as a default device is on, or a library is patched."""
        if not self._trusted or torch.get_default_dtype() is not torch.float32 or has_torch_function(_ANY_TENSOR):
            return None
        if (parts := self._parts.get(on_tensors)) is not None and not parts.is_current():
            parts = None
        if parts is not None and parts is self._examined:
            return parts
        if not originals.COMMON.are_intact():  # first, since making the parts tries Pillow out
            return None
        if parts is None or not parts.methods.is_unchanged():
            parts = self._parts[on_tensors] = Parts(self._transform, on_tensors)
            self._cuts += 1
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
        if others or (parts := self._parts_for(image)) is None:
            return self._transform(image, *others)
        return parts(image, self._defer)

    def _parts_for(self, value: Any) -> Parts | None:
        return self._current(isinstance(value, torch.Tensor))

    def of_file(self, file: IO[bytes], *others: Any) -> Any:
        image: Image.Image = Image.open(file)
        if not others and (parts := self._current()) and parts.head and pillow.is_unread_jpeg(image):
            # torchvision decodes first, and so draws nothing for a damaged file.
            source = pillow.from_jpeg(image, draws.undo_later(parts.draws_from_python))
            if parts.head.pays_for(source, decodes=True):
                return self._from_source(parts, parts.head, source, image.info)
            del source  # which holds the image
        image = image.convert("RGB")
        return self(image, *others)

    def of_array(self, array: Any) -> Any:
        """For the bytes of a grey or RGB image. NotImplemented if the dataset has to make the image itself."""
        if (parts := self._current()) is None:
            return NotImplemented
        height, width = array.shape[:2]
        source = pillow.Source(Pixels(array), width, height, 3 if array.ndim == 3 else 1)
        if parts.head is None or not pillow.is_within_limits(width, height):
            return parts(pillow.to_image(Picture(*source), {}), self._defer)
        return self._from_source(parts, parts.head, source, {})

    def _from_source(self, parts: Parts, head: Run, source: pillow.Source, info: dict[Any, Any]) -> Any:
        if len(parts.parts) == 1:
            return head.finish(source, info, self._defer)
        return parts(head.finish(source, info, False), self._defer, start=1)

    def _runs(self, on_tensors: bool = False) -> list[Run]:
        return parts.runs if (parts := self._current(on_tensors)) else []

    def _agrees(self, value: Any, load: Callable[["Fused"], Any]) -> bool:
        """Whether each run gives what its steps give. `load` must pass `value` to a Fused, in any form.

        No other step is tried, since it may have a state of its own. So a later run is tried on a stand-in.
        """
        for run in self._runs(on_tensors := isinstance(value, torch.Tensor)):
            if run is (parts := self._parts[on_tensors]).head:
                twin = Fused(self._transform, self._defer)
                twin._parts = {on_tensors: copy.copy(parts)}
                twin._parts[on_tensors].parts, given, ours = [run], value, partial(load, twin)
            else:
                ours = partial(run, given := run.example(made_up()))
            counts = run.served, run.missed
            agrees = _outcome(ours) == _outcome(partial(run.unfused, given))
            run.served, run.missed = counts
            if not agrees:
                return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return checked, (self._transform,)

    def __repr__(self) -> str:
        parts = current.parts if (current := self._current()) else [self._transform]
        return f"fuse({', '.join(repr(part) if isinstance(part, Run) else name_of(part) for part in parts)})"


def made_up() -> Image.Image:
    return Image.frombytes("RGB", (40, 30), np.random.default_rng(0).bytes(3600)).resize(
        (333, 290), Image.Resampling.NEAREST
    )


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
    image = made_up()
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if not fused._agrees(tensor, lambda twin: twin(tensor)):
        return False
    if not originals.jpeg_is_intact():
        return fused._agrees(image, lambda twin: twin(image))
    image.save(file := io.BytesIO(), "JPEG")
    return fused._agrees(Image.open(file).convert("RGB"), lambda twin: twin(file.getvalue()))


def checked(transform: Any) -> Fused:
    """One that has been tried on a made-up photograph, since another torchvision might draw or round otherwise."""
    fused = Fused(transform)
    with ignoring(Exception):  # such as a low limit on pixels
        fused._trusted = not (fused._runs() or fused._runs(on_tensors=True)) or _passes_trial(fused)
    if not fused._trusted:
        warn(
            "fuse() gave other results than the transform itself, so the transform runs as it is. The images are "
            "right. Upgrade loaderpool, or do without fuse() to silence this."
        )
    return fused
