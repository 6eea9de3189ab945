"""Which steps we know, and cutting a transform into the runs that can be fused and the steps that can't."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from loaderpool._errors import ignoring, raise_if_from_handler
from loaderpool._native.pictures import Picture
from loaderpool.torch import _private
from loaderpool._compat import Watch, is_unpatched

from . import geometry, originals, pillow
from .geometry import Change
from .pointwise import LookUp, apply, check_pointwise

_GEOMETRY: dict[str, Callable[[Any, bool], Change]] = {
    "CenterCrop": geometry.center_crop,
    "RandomCrop": geometry.random_crop,
    "RandomHorizontalFlip": geometry.horizontal_flip,
    "RandomResizedCrop": geometry.random_resized_crop,
    "RandomResizedCropAndInterpolation": geometry.timm_random_resized_crop,
    "RandomVerticalFlip": geometry.vertical_flip,
    "Resize": geometry.resize,
}
_TO_TENSOR = {"MaybePILToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToTensor"}
_POINTWISE = {"ConvertImageDtype", "Normalize", "ToDtype", "ToPureTensor"}
_FROM_TIMM = {"MaybePILToTensor", "MaybeToTensor", "RandomResizedCropAndInterpolation"}
_SMALL_IMAGE = 128 * 128  # up to here, torchvision's time goes to its calls more than to the pixels
_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2."

_V1_METHODS = "__call__", _private.MODULE_CALLEE, "forward", "get_params"
_V2_METHODS = (
    *("__call__", _private.MODULE_CALLEE, "forward", "transform", "make_params", "check_inputs"),
    *("_call_kernel", "_needs_transform_list"),
)


def _methods(step: Any) -> list[str]:
    return [name for name in (_V2_METHODS if _is_v2(step) else _V1_METHODS) if hasattr(type(step), name)]


def _is_v2(step: Any) -> bool:
    return type(step).__module__.startswith(_V2)


def _is_from_library(step: Any) -> bool:
    module = type(step).__module__
    return module == "timm.data.transforms" if type(step).__name__ in _FROM_TIMM else module == _V1 or _is_v2(step)


def _name_if_known(step: Any) -> str:
    """Only the libraries' own classes count, with their own methods and without hooks."""
    is_known = _is_from_library(step) and is_unpatched(step, *_methods(step)) and not _private.hooks(step)
    return type(step).__name__ if is_known else ""


@dataclass
class Run:
    """Steps that are done at once: changes of geometry, and then perhaps those that make a tensor."""

    geometry: list[Any] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    tail: list[Any] = field(default_factory=list)
    _look_ups: dict[int, LookUp | None] = field(default_factory=dict)

    @property
    def steps(self) -> list[Any]:
        return self.geometry + self.tail

    def _look_up(self, channels: int) -> LookUp | None:
        if channels not in self._look_ups:
            self._look_ups[channels] = LookUp.of(self.tail, channels) if self.tail else None
        return self._look_ups[channels]

    @cached_property
    def _resizes(self) -> bool:
        return any("Resize" in type(step).__name__ for step in self.geometry)

    def pays_for(self, picture: Picture, decodes: bool) -> bool:
        """Pillow crops, flips and copies a large image in less time than it takes to get at its pixels."""
        if self._resizes or math.prod(picture.size) <= _SMALL_IMAGE:
            return True
        if decodes and any("Crop" in type(step).__name__ for step in self.geometry):
            return True
        return picture.channels == 3 and (look_up := self._look_up(3)) is not None and look_up.gives_floats

    def __call__(self, value: Any, defer: bool = False) -> Any:
        if (picture := pillow.from_image(value)) is None or not self.pays_for(picture, decodes=False):
            return apply(self.steps, value)
        return self.finish(picture, value.info, defer, value)

    def finish(self, picture: Picture, info: dict[Any, Any], defer: bool, original: Any = None) -> Any:
        done = 0
        for change in self.changes:
            if not change(picture):
                break
            done += 1
        else:
            # torch's strides for an axis of length 1 follow rules of their own.
            if (look_up := self._look_up(picture.channels)) is not None and 1 not in picture.size:
                return look_up.defer(picture) if defer else look_up.make(picture)
        image = pillow.to_image(picture, info) if picture.changed or original is None else original
        return apply(self.steps[done:], image)

    def __repr__(self) -> str:
        return f"[{' + '.join(type(step).__name__ for step in self.steps)}]"


class Parts:
    """A transform as it is just now: a list of Runs and of the steps between them."""

    def __init__(self, transform: Any) -> None:
        self.parts: list[Any] = []
        self._watched: list[Any] = []
        self._classes: dict[type, list[str]] = {}  # with their methods, which may be patched or restored later
        for step in self._flatten(transform):
            if not self._join(step):
                self.parts.append(step)
        self.draws_from_python = any(type(step).__name__ in _FROM_TIMM for step in self._watched)
        self.head: Run | None = self.parts[0] if self.parts and type(self.parts[0]) is Run else None
        self._settings: list[Any] = [vars(step) for step in self._watched]
        self._arrays = [v for each in self._settings for v in each.values() if isinstance(v, torch.Tensor | np.ndarray)]
        self._settings_were = [{name: _copied(name, value) for name, value in each.items()} for each in self._settings]
        self.methods = Watch(self._classes.items())
        self._libraries = {originals.V2 if _is_v2(step) else originals.V1 for step in self._watched}
        self._libraries |= {originals.TIMM} if self.draws_from_python else set()
        self._arrays_were = [array.tolist() for array in self._arrays]

    def _flatten(self, step: Any) -> Iterator[Any]:
        if _is_from_library(step):
            self._classes[type(step)] = _methods(step)
        if _name_if_known(step) == "Compose" and type(step.transforms) in (list, tuple) and step.transforms:
            self._watched.append(step)
            for inner in step.transforms:
                yield from self._flatten(inner)
        else:
            yield step

    def _join(self, step: Any) -> bool:
        name = _name_if_known(step)
        last = self.parts[-1] if self.parts and type(self.parts[-1]) is Run else None
        run = last if last is not None and bool(last.tail) == (name in _POINTWISE) else Run()
        with ignoring(Exception):  # a setting that we don't know
            if name in _GEOMETRY:
                run.changes.append(_GEOMETRY[name](step, _is_v2(step)))
                run.geometry.append(step)
            elif name in _TO_TENSOR or (name in _POINTWISE and run is last):
                check_pointwise(step)
                # What v1 makes of a tv_tensors.Image depends on a global setting.
                geometry.require(_is_v2(step) or not any(type(each).__name__ == "ToImage" for each in run.tail))
                run.tail.append(step)
            else:
                return False
            if run is last or not any(type(part) is Run and part.tail for part in self.parts):  # or it gets a tensor
                self.parts += [] if run is last else [run]
                self._watched.append(step)
                return True
        return False

    def is_current(self) -> bool:
        """Programs change sizes, lists of steps and much else while they train."""
        try:
            same_arrays = not self._arrays or [array.tolist() for array in self._arrays] == self._arrays_were
            return same_arrays and self._settings == self._settings_were
        except (RuntimeError, ValueError) as error:  # an array was replaced, and == gave an array
            raise_if_from_handler(error)
            return False

    def libraries_are_intact(self) -> bool:
        return all(library.are_intact() for library in self._libraries)


def _copied(name: str, value: Any) -> Any:
    """A module has many more empty dicts, and comparing them all would take as long as a small image."""
    matters = isinstance(value, list) or (isinstance(value, dict) and (value or name in _private.HOOKS))
    return copy.copy(value) if matters else value
