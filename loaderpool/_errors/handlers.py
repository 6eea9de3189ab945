"""Telling what a signal handler raised from an error of the code that it interrupted. The type says nothing."""

import contextlib
import traceback
from types import FrameType
from typing import Any

from loaderpool._native.handlers import is_handler, is_wrapper, note_handlers

_MOST_WRAPPED = 16


def from_signal_handler(error: BaseException) -> bool:
    """Whether it has nothing to do with the code that it interrupted, even if that code has wrapped it in another."""
    note_handlers()
    frames = _frames(error)
    for _ in range(_MOST_WRAPPED):
        if isinstance(error, KeyboardInterrupt) or any(map(_is_handlers, frames)):
            return True
        inner = error.__cause__ or error.__context__
        # A context that was caught elsewhere is just what the loop is handling while it goes on loading.
        if inner is None or not (inner_frames := _frames(inner)) or inner_frames[0] not in frames:
            return False
        error, frames = inner, inner_frames
    return False


def _is_handlers(frame: FrameType) -> bool:
    """A decorator's code may also be around a dataset's, so there it depends on the function that it closes over."""
    code = frame.f_code
    if not is_wrapper(code):
        return is_handler(code)
    inner = (getattr(frame.f_locals.get(name), "__code__", None) for name in code.co_freevars)
    return any(map(is_handler, inner))


def _frames(error: BaseException) -> list[FrameType]:
    """From where it was caught to where it was raised."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def raise_if_from_handler(error: BaseException) -> None:
    """The first line of an `except` in the training process that would put up with the error."""
    if from_signal_handler(error):
        raise error


class ignoring(contextlib.suppress):
    """Lets through what a signal handler raised. Its TimeoutError is an OSError."""

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        return bool(super().__exit__(kind, error, trace)) and not from_signal_handler(error)
