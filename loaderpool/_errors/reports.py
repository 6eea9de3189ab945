"""Telling the user: in a note on an error, a warning, or the log."""

import logging
import sys
import warnings
from functools import partial
from types import FrameType

from loaderpool._native.process import with_signals_held

_log = logging.getLogger("loaderpool")

_NOT_THE_USERS = (
    "loaderpool.",
    "torch.utils.data.dataloader",
    "contextlib",
    "accelerate.",
    "lightning.",
    "torch.optim.",
)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, also on Python 3.10 and on frozen dataclasses."""
    notes = vars(error).get("__notes__", [])
    if note not in notes:
        vars(error)["__notes__"] = [*notes, note]


def warn(message: str) -> None:
    """Warns at the line of the user's program that led here."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    with_signals_held(partial(warnings.warn, message, stacklevel=level))


def log(level: int, message: str, *arguments: object) -> None:
    """logging would swallow what a signal handler raises while a record is being written."""
    with_signals_held(partial(_log.log, level, message, *arguments))


log_warning = partial(log, logging.WARNING)


class WarnOnce:
    """One loader's. Messages that are the same up to a colon count as one."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if (topic := message.partition(":")[0]) not in self._said:
            self._said.add(topic)
            warn(message)
