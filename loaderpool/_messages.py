"""The wording of what happened, where, and what to do about it."""

import contextlib
import errno
import operator
import reprlib
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loaderpool._errors import WorkerDiedError, WorkerTimeoutError, add_note
from loaderpool._protocol import Stage

# The exit code of a worker that found itself iterating a loader while it imported the main module.
MISSING_GUARD = 97

CLOSED = "This iterator was closed. Call iter() on the loader again."
INTERRUPTED = "This iterator was interrupted in the middle of a step. Call iter() on the loader again."

_short = reprlib.Repr()
_short.maxlist, _short.maxstring, _short.maxother = 12, 300, 100

_ADVICE = {
    signal.SIGKILL: "SIGKILL often comes from the out-of-memory killer. Use fewer workers or smaller batches, or set "
    "max_restarts.",
    signal.SIGSEGV: "Native code crashed or overflowed its stack. If it uses threads, MPI or RDMA, try "
    'multiprocessing_context="spawn". max_restarts with max_skips leaves out a sample that crashes.',
    signal.SIGBUS: "A mapped file shrank or couldn't be read, or the system refused memory (vm.overcommit_memory=2).",
    signal.SIGABRT: "Native code called abort(); it may have said why on stderr. max_restarts with max_skips leaves "
    "out a sample that crashes.",
}
_GUARD = (
    "Under spawn and forkserver each worker imports the main module: put the code that iterates under "
    '`if __name__ == "__main__":`.'
)


def show(value: Any) -> str:
    return _short.repr(value)


def clean_index(key: Any) -> Any:
    """A NumPy or torch integer as a plain one; any other key as it is."""
    with contextlib.suppress(TypeError):
        return operator.index(key)
    return key


def field_name(path: Sequence[Any], root: str = "sample") -> str:
    return root + "".join(f"[{show(step)}]" for step in path[:8]) + ("..." if len(path) > 8 else "")


def activity(stage: int, indices: Sequence[Any] | None, offset: int | None) -> str:
    """What a worker is doing. `indices` are its batch's, or None for a stream."""
    if stage == Stage.STARTING:
        return "while starting"
    if stage == Stage.INIT:
        return "in worker_init_fn"
    if stage in (Stage.IDLE, Stage.LEAVING):
        return "between batches"
    if indices is not None and offset is not None:
        verb = "loading" if stage == Stage.FETCH else "collating"
        return f"while {verb} sample {show(clean_index(indices[offset]))}"
    verb = {Stage.FETCH: "loading", Stage.COLLATE: "collating", Stage.PICKLE: "pickling"}[Stage(stage)]
    if indices is None:
        return f"while {verb} a batch of its stream"
    return f"while {verb} the batch of samples {show([clean_index(key) for key in indices[:13]])}"


@dataclass(frozen=True)
class Scene:
    """Where a worker was when it died or stalled."""

    worker: int
    pid: int
    stage: int
    activity: str
    index: Any
    stack: str

    def _stack(self) -> str:
        return f"\nThe worker's Python stack:\n{self.stack}" if self.stack else ""

    def death(self, number: int | None, exit_code: int | None, lost_socket: bool) -> WorkerDiedError:
        if lost_socket:
            number = exit_code = None
            what = "lost its socket: a descriptor was closed"
            advice = (
                "Code in the worker closed a file descriptor that it doesn't own. Look for a file that is closed "
                "twice, or for os.closerange."
            )
        elif number is not None:
            number = signal.Signals(number) if number in list(signal.Signals) else number
            what = f"is killed by signal {getattr(number, 'name', number)}"
            advice = _ADVICE.get(number, "Find what sent the signal, or set max_restarts.")  # type: ignore[call-overload]
        elif self.stage == Stage.STARTING:
            what = "exited unexpectedly"
            advice = _GUARD if exit_code == MISSING_GUARD else f"Its reason should be on stderr. {_GUARD}"
        elif exit_code is not None:
            what = f"exited unexpectedly with exit code {exit_code}"
            advice = "Code in a worker should raise an exception, not exit."
        else:
            what = "exited unexpectedly"
            advice = "Its status is unknown: SIGCHLD is ignored, or other code collected it. " + _ADVICE[signal.SIGKILL]
        return WorkerDiedError(
            f"DataLoader worker (pid {self.pid}) {what} {self.activity}.\n{advice}{self._stack()}",
            worker_id=self.worker,
            pid=self.pid,
            signal=number,
            exit_code=exit_code,
            index=self.index,
        )

    def timeout(self, seconds: float) -> WorkerTimeoutError:
        return WorkerTimeoutError(
            f"DataLoader timed out after {seconds} seconds. {self._stuck()}\n"
            f"Raise timeout if this is just slow, or set max_restarts.{self._stack()}",
            worker_id=self.worker,
            pid=self.pid,
            index=self.index,
            stack=self.stack or None,
        )

    def stall(self, seconds: float) -> str:
        return (
            f"DataLoader has waited {seconds:.0f} seconds for a batch. {self._stuck()}\n"
            f"It goes on waiting; set timeout to make this an error.{self._stack()}"
        )

    def _stuck(self) -> str:
        return f"Worker {self.worker} (pid {self.pid}) is stuck {self.activity}."


def explain_closed_descriptor(error: BaseException) -> None:
    if isinstance(error, OSError) and error.errno in (errno.EBADF, errno.ENOTSOCK):
        add_note(error, "A descriptor was closed by code in this process that doesn't own it.")
