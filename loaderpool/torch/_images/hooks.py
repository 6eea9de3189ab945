"""In a worker, `Compose` and the weights' presets are fused wherever the user's code calls them."""

import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from loaderpool._compat import hook
from loaderpool._errors import ignoring

if TYPE_CHECKING:
    from .hooked import Hooked
    from .steps import Parts

_COMPOSES = [("transforms.transforms", "Compose", "__call__"), ("transforms.v2._container", "Compose", "forward")]
_PRESETS = "transforms._presets", "ImageClassification", "forward"
_MOST_KEPT = 64  # transforms. Beyond that, a program makes them anew for each sample
_COMPARED = 4  # the latest of them, with one that is new

_active: "Hooks | None" = None


def _settings(step: Any) -> Any:
    """Equal for two steps only if they do the same."""
    if not type(step).__module__.startswith("torchvision.transforms."):
        return id(step)
    return type(step), [(name, _plain(value)) for name, value in vars(step).items()]


def _plain(value: Any) -> Any:
    return (value.dtype, value.tolist()) if hasattr(value, "tolist") else value


class Hooks:
    """One epoch's. A transform is known by its steps, and is fused from its second call on."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, ...], list[Any]] = {}  # by their ids
        self.hooked: dict[tuple[int, ...], Hooked] = {}
        self._thread: int | None = None  # the one that fetches, if no other does
        self.was_called = False

    def start_batch(self, is_alone: bool) -> None:
        global _active
        _active, self._thread = self, threading.get_ident() if is_alone else None
        if not self.was_called:
            for place in *_COMPOSES, _PRESETS:
                kind = getattr(sys.modules.get(module := f"torchvision.{place[0]}"), place[1], None)
                if isinstance(kind, type) and kind.__module__ == module:
                    hook(kind, place[2], _in_front_of_preset if place is _PRESETS else _in_front_of_compose)
        for each in list(self.hooked.values()):
            each.catch_up()

    def close(self) -> None:
        global _active
        _active = None if _active is self else _active
        for each in self.hooked.values():
            each.close()

    def parts_for(self, steps: Any, inputs: tuple[Any, ...]) -> "Parts | None":
        hooked = self._find(steps) if type(steps) in (list, tuple) and steps else None
        return None if hooked is None else hooked.parts_for(inputs, self._thread)

    def _find(self, steps: Any) -> "Hooked | None":
        if (found := self.hooked.get(key := tuple(map(id, steps)))) is not None:
            return found
        self.was_called = True
        if key not in self._steps:
            if len(self._steps) >= _MOST_KEPT:
                return None
            if (twin := self._twin_of(steps)) is None:
                self._steps[key] = list(steps)
                return None
            key = twin
        if key not in self.hooked:
            from .hooked import Hooked  # it imports much, which a dataset without images shouldn't wait for

            self.hooked[key] = Hooked(self._steps[key])
        return self.hooked[key]

    def _twin_of(self, steps: Any) -> tuple[int, ...] | None:
        kinds = list(map(type, steps))
        for key, other in list(self._steps.items())[-_COMPARED:]:
            if kinds == list(map(type, other)) and _are_equal(steps, other):
                return key
        return None


def _are_equal(steps: Any, others: Any) -> bool:
    with ignoring(Exception):
        return all(one is other or _settings(one) == _settings(other) for one, other in zip(steps, others))
    return False


def _in_front_of(original: Callable[..., Any], steps_of: Callable[[Any], Any]) -> Callable[..., Any]:
    def fused(self: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        hooks = None if _active is None or named or not inputs or torch.compiler.is_compiling() else _active
        if hooks is not None and (parts := hooks.parts_for(steps_of(self), inputs)) is not None:
            if len(inputs) == 1:
                return parts(inputs[0])
            if original.__name__ == "forward" and parts.is_all_v2:
                return parts(inputs[0]), *inputs[1:]
        return original(self, *inputs, **named)

    def call(self: Any, /, *inputs: Any, **named: Any) -> Any:
        return fused(self, inputs, named)

    # TorchScript compiles the original's source with the globals of the function that it finds.
    return FunctionType(call.__code__, original.__globals__, closure=call.__closure__)


def _in_front_of_compose(original: Callable[..., Any]) -> Callable[..., Any]:
    return _in_front_of(original, lambda compose: vars(compose).get("transforms"))


def _in_front_of_preset(original: Callable[..., Any]) -> Callable[..., Any]:
    return _in_front_of(original, lambda preset: (preset,))
