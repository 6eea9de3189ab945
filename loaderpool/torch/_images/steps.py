"""Which steps we know, and cutting a transform into the runs that can be fused and the steps that can't."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loaderpool._compat import Watch, is_unpatched
from loaderpool._errors import ignoring, raise_if_from_handler
from loaderpool.torch import _private

from . import colour, geometry, originals
from .geometry import Change
from .pointwise import check_pointwise
from .runs import Preset, Run

_CHANGES: dict[str, Callable[[Any, bool], Change]] = {
    "CenterCrop": geometry.center_crop,
    "ColorJitter": colour.jitter,
    "Pad": geometry.pad,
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
_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2."
_PRESET = "ImageClassification"
_MODULES = {**dict.fromkeys(_FROM_TIMM, "timm.data.transforms"), _PRESET: "torchvision.transforms._presets"}

_V1_METHODS = "__call__", _private.MODULE_CALLEE, "forward", "get_params"
_V2_METHODS = (
    *("__call__", _private.MODULE_CALLEE, "forward", "transform", "make_params", "check_inputs"),
    *("_call_kernel", "_needs_transform_list", "_generate_value"),
)


def _methods(step: Any) -> list[str]:
    return [name for name in (_V2_METHODS if _is_v2(step) else _V1_METHODS) if hasattr(type(step), name)]


def _is_v2(step: Any) -> bool:
    return type(step).__module__.startswith(_V2)


def _is_from_library(step: Any) -> bool:
    module = type(step).__module__
    return module == _MODULES.get(type(step).__name__, _V1) or _is_v2(step)


def _name_if_known(step: Any) -> str:
    """Only the libraries' own classes count, with their own methods and without hooks."""
    is_known = _is_from_library(step) and is_unpatched(step, *_methods(step)) and not _private.hooks(step)
    return type(step).__name__ if is_known else ""


def _jitters(step: Any) -> bool:
    return type(step).__name__ == "ColorJitter"


def _change_for(step: Any, on_tensors: bool) -> Change | None:
    """None for a step or a setting that we don't know."""
    with ignoring(Exception):
        if on_tensors:
            geometry.require(_is_v2(step) and getattr(step, "antialias", True) is True and not _jitters(step))
            geometry.require(getattr(step, "padding_mode", "constant") == "constant")
            geometry.require(not hasattr(step, "fill") or type(_private.fill(step)) is int)
        return _CHANGES[_name_if_known(step)](step, _is_v2(step))
    return None


def _changes(steps: list[Any], on_tensors: bool) -> list[Any]:
    """For the first few."""
    return list(itertools.takewhile(bool, (_change_for(step, on_tensors) for step in steps)))


def _is_pointwise(step: Any, v2_only: bool) -> bool:
    with ignoring(Exception):
        check_pointwise(step)
        return _name_if_known(step) in _POINTWISE and (_is_v2(step) or not v2_only)
    return False


def _keeps_bytes(step: Any) -> bool:
    if (name := type(step).__name__) in ("ConvertImageDtype", "ToDtype"):
        return step.dtype is torch.uint8
    return name not in ("MaybeToTensor", "Normalize", "ToTensor")


def _image_run(steps: list[Any]) -> Run | None:
    """Of the first few."""
    if _name_if_known(steps[0]) == _PRESET:
        with ignoring(Exception):
            return Preset(steps[0])
    count = len(changes := _changes(steps, on_tensors=False))
    if count < len(steps) and (name := _name_if_known(steps[count])) in _TO_TENSOR:
        # What v1 makes of a tv_tensors.Image depends on a global setting.
        count += 1 + _count(steps[count + 1 :], lambda step: _is_pointwise(step, v2_only=name == "ToImage"))
    else:  # the result is an image
        count = _count(steps[:count], lambda step: not _jitters(step))
    return Run(steps[:count], changes[:count]) if count else None


def _tensor_run(steps: list[Any], on_tensors: bool) -> Run | None:
    def leads(step: Any) -> bool:
        return _is_v2(step) and _name_if_known(step) in ("ToImage", "PILToTensor", "ToDtype") and _keeps_bytes(step)

    lead = steps[: _count(steps, leads)]
    if _V2[:-1] not in sys.modules or not (on_tensors or any(type(step).__name__ in _TO_TENSOR for step in lead)):
        return None
    changes = _changes(rest := steps[len(lead) :], on_tensors=True)
    rest = rest[: len(changes) + _count(rest[len(changes) :], lambda step: _is_pointwise(step, v2_only=True))]
    if not (changes or (on_tensors and not all(map(_keeps_bytes, rest)))):
        return None
    from .tensor_runs import TensorRun, resizes_as_we_know  # it imports v2, which takes long

    are_intact = originals.V2.are_intact() and originals.V2_ON_TENSORS.are_intact()
    return TensorRun(lead, rest, changes) if are_intact and resizes_as_we_know() else None


def _count(steps: list[Any], suits: Callable[[Any], bool]) -> int:
    return len(list(itertools.takewhile(suits, steps)))


class Parts:
    """A transform as it is just now, for PIL images or for tensors of bytes: Runs, and the steps between them."""

    def __init__(self, transform: Any, on_tensors: bool) -> None:
        self.parts: list[Any] = []
        self._hint: str | None = None  # about the first step that runs as it is
        self._watched: list[Any] = []
        self._classes: dict[type, list[str]] = {}  # with their methods, which may be patched or restored later
        self._libraries: set[Any] = set()
        self._cut(list(self._flatten(transform)), on_tensors)
        self.runs = [part for part in self.parts if isinstance(part, Run)]
        # The first that is watched is the Compose itself.
        self.is_all_v2 = len(self.runs) == len(self.parts) and all(map(_is_v2, self._watched[1:]))
        self.draws_from_python = any(type(step).__name__ in _FROM_TIMM for step in self._watched)
        self.head: Run | None = self.parts[0] if isinstance(self.parts[0], Run) else None
        self._settings: list[Any] = [vars(step) for step in self._watched]
        self._arrays = [v for each in self._settings for v in each.values() if isinstance(v, torch.Tensor | np.ndarray)]
        self._settings_were = [{name: _copied(name, value) for name, value in each.items()} for each in self._settings]
        self.methods = Watch(self._classes.items())
        self._libraries |= {originals.V2 if _is_v2(step) else originals.V1 for step in self._watched}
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

    def _cut(self, steps: list[Any], on_tensors: bool) -> None:
        """A step of the user's may give anything. A run that gets what it isn't for runs its steps as they are."""
        on_bytes = True
        while steps:
            run = on_bytes and (_tensor_run(steps, on_tensors) or (not on_tensors and _image_run(steps)))
            count = len(run.names) if run else 1
            taken, steps = steps[:count], steps[count:]
            self.parts.append(run or taken[0])
            if run:
                self._watched += taken
                self._libraries.update(run.libraries)
                for step in filter(_jitters, taken):
                    self._libraries |= {originals.COLOUR, *[originals.V2_COLOUR] * _is_v2(step)}
            elif self._hint is None and (len(self.parts) > 1 or name_of(taken[0]) != "ToPILImage"):
                self._hint = _hint_for(taken[0], on_tensors, steps)
            for step in filter(_is_from_library, taken):
                if (name := type(step).__name__) == "ToPILImage":
                    on_tensors, on_bytes = False, True
                elif name in _TO_TENSOR or name in _POINTWISE or name == _PRESET:
                    on_tensors, on_bytes = True, on_bytes and name != _PRESET and _keeps_bytes(step)

    def __call__(self, value: Any, defer: bool = False, start: int = 0) -> Any:
        last, is_current = self.parts[-1], True
        for place, part in enumerate(self.parts[start:], start + 1):
            if not isinstance(part, Run):
                value = part(value)
                is_current = place == len(self.parts) or (
                    is_current and self.is_current()
                )  # it may change a later step
            else:
                value = part(value, defer and part is last) if is_current else part.unfused(value)
        return value

    def hint(self) -> str | None:
        """What is left slow, and what to change."""
        for run in self.runs:
            if run.missed > run.served:
                return f"{run.names[0]} runs as it is, since it gets {run.misfit}. Give it RGB images from Pillow"
        return self._hint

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


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _hint_for(step: Any, on_tensors: bool, later: list[Any]) -> str:
    name, is_known = name_of(step), _name_if_known(step) in _CHANGES
    if name == _PRESET:
        return "The weights' transform runs as it is. It is fused for PIL images"
    if _jitters(step):
        return f"{name} runs as it is. It is fused without hue, if only fused steps lie between it and ToTensor"
    if is_known and on_tensors:
        return f"{name} runs as it is on these tensors. Put it before the step that makes a tensor"
    if is_known:
        return f"{name} runs as it is, since one of its settings, such as the interpolation, can't be fused"
    if any("Crop" in type(each).__name__ or "Resize" in type(each).__name__ for each in later):
        return f"{name} runs as it is, on the whole image. If you can, put it after the cropping and resizing"
    return f"{name} runs as it is. If it takes long, do it to whole batches on the device"


def _copied(name: str, value: Any) -> Any:
    """A module has many more empty dicts, and comparing them all would take as long as a small image."""
    matters = isinstance(value, list) or (isinstance(value, dict) and (value or name in _private.HOOKS))
    return copy.copy(value) if matters else value
