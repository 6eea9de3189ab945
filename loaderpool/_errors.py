"""The errors that are ours, and notes on other people's."""

import errno
import resource
from typing import Any


class WorkerDiedError(RuntimeError):
    """A worker process ended without being asked to. Each field is None where it isn't known."""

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
    """The loop waited longer than `timeout` for a worker. Each field is None where it isn't known."""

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


def loud(error: BaseException) -> BaseException:
    """The error, unless it is a StopIteration, which out of `next()` would pass for the end of the epoch."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("StopIteration was raised, which would have ended the epoch silently.")
    replacement.__cause__ = error
    return replacement


def explain_limit(error: BaseException) -> None:
    """Adds the name and value of the limit behind an error, if there is one."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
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
    else:
        return
    add_note(error, note)


def _limit(which: int) -> str:
    soft = resource.getrlimit(which)[0]
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)
