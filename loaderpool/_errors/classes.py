"""The errors that users catch by name."""

from typing import Any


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
