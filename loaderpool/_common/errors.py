"""Our errors and warnings, and notes on other people's errors."""

import contextlib
import errno
import logging
import resource
import sys
import traceback
import warnings
from functools import partial
from types import FrameType
from typing import Any

from loaderpool._native.handlers import is_handler, is_wrapper, note_handlers
from loaderpool._native.process import with_signals_held

from .thread_limits import limits_on_threads

_log = logging.getLogger("loaderpool")

_NOT_THE_USERS = (
    "loaderpool.",
    "torch.utils.data.dataloader",
    "contextlib",
    "accelerate.",
    "lightning.",
    "torch.optim.",
)
_MOST_WRAPPED = 16


class WorkerDiedError(RuntimeError):
    """A worker process ended without being asked to. `next()` raises it, unless `max_restarts` allows a new worker.

    Attributes:
        worker_id: The worker's number, from 0.
        pid: Its process id.
        signal: The signal that killed it.
        exit_code: What it exited with, if no signal killed it.
        index: The sample that it was loading.

    Each is None where it isn't known.
    """

    __module__ = "loaderpool"

    def __init__(
        self,
        message: str,
        *,
        worker_id: int | None = None,
        pid: int | None = None,
        signal: int | None = None,
        exit_code: int | None = None,
        index: Any = None,
    ) -> None:
        super().__init__(message)
        self.worker_id = worker_id
        self.pid = pid
        self.signal = signal
        self.exit_code = exit_code
        self.index = index


class WorkerTimeoutError(RuntimeError):
    """A worker was stuck for longer than `timeout`. `next()` raises it, unless `max_restarts` allows a new worker.

    Attributes:
        worker_id: The worker's number, from 0.
        pid: Its process id.
        index: The sample that it was loading.
        stack: Its Python stack, as text.

    Each is None where it isn't known.
    """

    __module__ = "loaderpool"

    def __init__(
        self,
        message: str,
        *,
        worker_id: int | None = None,
        pid: int | None = None,
        index: Any = None,
        stack: str | None = None,
    ) -> None:
        super().__init__(message)
        self.worker_id = worker_id
        self.pid = pid
        self.index = index
        self.stack = stack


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


def log_warning(message: str, *arguments: object) -> None:
    """logging would swallow what a signal handler raises while a record is being written."""
    with_signals_held(partial(_log.warning, message, *arguments))


class WarnOnce:
    """One loader's. Messages that are the same up to a colon count as one."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if (topic := message.partition(":")[0]) not in self._said:
            self._said.add(topic)
            warn(message)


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


def explain_limit(error: BaseException) -> None:
    """Adds the name and value of the limit behind an error, if there is one."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else error.errno if isinstance(error, OSError) else None
    if number in (errno.EMFILE, errno.ETOOMANYREFS):
        note = (
            f"The process ran out of file descriptors: `ulimit -n` (RLIMIT_NOFILE) is "
            f"{_limit(resource.RLIMIT_NOFILE)}. Raise it, or use fewer workers."
        )
    elif number == errno.EFBIG:
        note = f"`ulimit -f` (RLIMIT_FSIZE) is {_limit(resource.RLIMIT_FSIZE)} bytes, and limits shared memory too."
    elif number == errno.ENOMEM:
        note = (
            f"The process ran out of memory or of mappings: `ulimit -v` (RLIMIT_AS) is {_limit(resource.RLIMIT_AS)}; "
            "see also vm.overcommit_memory and vm.max_map_count. Use smaller batches or fewer workers."
        )
    elif number == errno.EAGAIN or (type(error) is RuntimeError and str(error) == "can't start new thread"):
        if any("`ulimit" in str(note) for note in getattr(error, "__notes__", ())):  # from the process that failed
            return
        note = (
            f"If a process or thread couldn't start: {limits_on_threads()}. Raise it, or use fewer workers or threads."
        )
    else:
        return
    add_note(error, note)


def is_closed_descriptor(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EBADF, errno.ENOTSOCK)


def _limit(which: int) -> str:
    soft = resource.getrlimit(which)[0]
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)
