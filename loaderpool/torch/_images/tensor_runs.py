"""v2's geometry on tensors of bytes. It is Pillow's with other weights, and its results have torch's layouts."""

import functools
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from loaderpool._native.pictures import Picture, Pixels, Unsure
from loaderpool._native.rows import array_over

from . import originals, pillow
from .geometry import Change
from .pillow import BICUBIC, BILINEAR, Size, Source
from .pointwise import LookUp, apply
from .runs import SMALL_IMAGE, Run, written

_MODES = {BILINEAR: InterpolationMode.BILINEAR, BICUBIC: InterpolationMode.BICUBIC}
_LARGE = 1 << 18  # pixels of a tensor, from which torch's own resizing is quicker
_TRIALS = [(20, 31, 15, 20), (9, 12, 17, 11), (70, 12, 9, 19)]  # old and new sizes


class _Plan:
    """Notes what is done to a Picture, and the layout that torch would give the result."""

    channels = 3

    def __init__(self, size: Size, channels_last: bool) -> None:
        self.size, self.channels_last = size, channels_last
        self.moves: list[tuple[Any, ...]] = []  # a method of Picture's, and its arguments
        self.copied = 0  # so many of them end in a new tensor, and the rest only take a view of it
        self.is_thin = 1 in size  # torch's strides for an axis of length 1 follow rules of their own
        self._has_gaps = False

    def _note(self, size: Size, *move: Any) -> None:
        self.moves.append(move)
        self.size, self.is_thin = size, self.is_thin or 1 in size
        if move[0] is not Picture.crop:
            self.copied, self._has_gaps = len(self.moves), False

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        self._has_gaps |= width != self.size[0]
        self._note((width, height), Picture.crop, left, top, width, height)

    def flip(self, vertically: bool) -> None:
        self._note(self.size, Picture.flip, vertically)

    def pad(self, left: int, top: int, right: int, bottom: int, mode: str, fill: bytes) -> None:
        self.channels_last = False
        self._note(
            (self.size[0] + left + right, self.size[1] + top + bottom),
            Picture.pad,
            left,
            top,
            right,
            bottom,
            mode,
            fill,
        )

    def resize(self, width: int, height: int, filter_: int, down_first: bool) -> None:
        if (width, height) != self.size:
            self.channels_last &= not self._has_gaps
            self._note((width, height), Picture.resize, width, height, filter_, False, True)


def _by_torch(tensor: Any, method: Any, *given: Any) -> Any:
    if method is Picture.crop:
        return v2.functional.crop(tensor, given[1], given[0], given[3], given[2])
    if method is Picture.flip:
        return v2.functional.vertical_flip(tensor) if given[0] else v2.functional.horizontal_flip(tensor)
    if method is Picture.pad:
        return v2.functional.pad(tensor, list(given[:4]), given[5][0])
    return v2.functional.resize(tensor, [given[1], given[0]], _MODES[given[2]], antialias=True)


def _source_of(tensor: Any) -> tuple[Source, bool] | None:
    """With whether its channels come last. None unless it is a dense RGB image."""
    if type(tensor) not in (torch.Tensor, tv_tensors.Image):
        return None
    array = array_over(tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor))
    if array is None or array.dtype != np.uint8 or array.ndim != 3 or len(array) != 3:
        return None
    _, height, width = array.shape
    channels_last = array.strides == (1, 3 * width, 3)
    if not ((channels_last or array.strides == (width * height, width, 1)) and pillow.is_within_limits(width, height)):
        return None
    return Source(Pixels(array.transpose(1, 2, 0)), width, height, 3), channels_last


@functools.cache
def resizes_as_we_know() -> bool:
    """On some CPUs, torchvision resizes bytes as floats."""
    noise = np.random.default_rng(0).integers(256, size=(31, 70, 3), dtype=np.uint8)

    def agrees(width: int, height: int, new_width: int, new_height: int, filter_: int) -> bool:
        move, array = (new_width, new_height, filter_, False, True), noise[:height, :width]
        (picture := Picture(Pixels(array), width, height, 3)).resize(*move)
        picture.write(ours := torch.empty(3, new_height, new_width, dtype=torch.uint8))
        return torch.equal(ours, _by_torch(torch.from_numpy(array).permute(2, 0, 1), Picture.resize, *move))

    return all(agrees(*sizes, filter_) for sizes in _TRIALS for filter_ in _MODES)


class TensorRun(Run):
    """`lead` makes a tensor of bytes, or keeps one. The first of the other steps have `changes`."""

    libraries = (originals.V2_ON_TENSORS,)

    def __init__(self, lead: list[Any], steps: list[Any], changes: list[Change]) -> None:
        super().__init__(lead + steps, changes)
        self._lead, self._rest, self.tail = lead, steps, steps[len(changes) :]

    def example(self, image: Any) -> Any:
        return v2.functional.pil_to_tensor(image)

    def _look_up_for(self, kind: type | None, channels_last: bool, with_tail: bool) -> LookUp | None:
        """`kind` is that of the input, if it is a tensor."""
        if (key := (kind, channels_last, with_tail)) not in self._look_ups:

            def lay_out(image: Any) -> Any:
                tensor = apply(
                    self._lead, image if kind is None else v2.functional.pil_to_tensor(image).as_subclass(kind)
                )
                return tensor if channels_last else tensor.contiguous().as_subclass(type(tensor))

            self._look_ups[key] = LookUp.of([lay_out, *self.tail * with_tail], 3)
        return self._look_ups[key]

    def pays_for(self, source: Source, decodes: bool) -> bool:
        return source.channels == 3 and self._look_up_for(None, True, False) is not None

    def __call__(self, value: Any, defer: bool = False) -> Any:
        if (found := _source_of(value)) is None:
            return super().__call__(value, defer)
        # torch's own kernels are as quick as ours, but for its calls and for Normalize where the channels come last.
        if found[0].width * found[0].height > SMALL_IMAGE and not (found[1] and "Normalize" in self.names):
            return self.unfused(value)
        return self._finish(*found, type(value), defer, value)

    def finish(self, source: Source, info: dict[Any, Any], defer: bool, original: Any = None) -> Any:
        if not self.pays_for(source, False):
            return self.unfused(pillow.to_image(Picture(*source), info))
        return self._finish(source, True, None, defer, original)

    def _finish(self, source: Source, channels_last: bool, kind: type | None, defer: bool, original: Any) -> Any:
        plan: Any = _Plan((source.width, source.height), channels_last)
        self.served += 1
        done, tensor = 0, None
        while done < len(self.changes) and not plan.is_thin and self.changes[done](plan):
            done += 1
        if kind is not None and source.width * source.height > _LARGE and not plan.is_thin:
            while any(move[0] is Picture.resize for move in plan.moves):
                original, plan.copied = _by_torch(original, *plan.moves.pop(0)), max(0, plan.copied - 1)
            source, _ = _source_of(original)  # type: ignore[misc]
        if not plan.is_thin:
            try:
                look_up = self._look_up_for(kind, plan.channels_last, True)
                if done == len(self.changes) and look_up is not None and not look_up.gives_bytes:
                    return written(look_up, _moved(source, plan.moves), defer, original)
                if plan.copied and (look_up := self._look_up_for(kind, plan.channels_last, False)) is not None:
                    tensor = look_up.make(_moved(source, plan.moves[: plan.copied]))
                    del plan.moves[: plan.copied]
            except Unsure:
                pass
        if tensor is None:
            tensor = apply(self._lead, pillow.to_image(Picture(*source), {}) if original is None else original)
        for move in plan.moves:
            tensor = _by_torch(tensor, *move)
        return apply(self._rest[done:], tensor)


def _moved(source: Source, moves: list[tuple[Any, ...]]) -> Picture:
    picture = Picture(*source)
    for method, *arguments in moves:
        method(picture, *arguments)
    return picture
