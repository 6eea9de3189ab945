"""One worker process, as the main process sees it."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from loaderpool._handover import OUTSIDE_SIGNALS, STACK_SIGNAL, BlockingName, Handover, forking
from loaderpool._messages import MISSING_GUARD
from loaderpool._native import board, descriptor, process
from loaderpool._native.channel import Channel, wait
from loaderpool._native.memory import Mapping
from loaderpool._protocol import Job, Stage

_NAME = "loaderpool-worker"
_STACK_WAIT = 0.25
_STACK_BYTES = 32 << 10


class WorkerProcess:
    """Its descriptors exist from construction on, so `release` can clean up after a start that failed."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.pid = 0
        self.handle: descriptor.Descriptor | None = None  # a pidfd, where the kernel has them
        self._process: Any = None
        self._exited = False
        self._method = ""
        self._stack_start = board.SIZE
        ours, self._their_socket = descriptor.socket_pair()
        self.channel = Channel(ours, blocking=False)
        self._their_lifeline, self._lifeline = descriptor.pipe_pair()
        self._report = descriptor.memory_file(b"loaderpool-board")
        os.ftruncate(self._report.fd, board.SIZE)
        self.board = board.Board(Mapping(self._report))

    def start(self, context: Any, target: Callable[[Handover], None], job: Job) -> None:
        current = multiprocessing.current_process()
        if getattr(current, "_inheriting", False) and current.name.startswith(_NAME):
            os._exit(MISSING_GUARD)
        self._method = context.get_start_method()
        handover = Handover(
            self.worker,
            self._method,
            os.getpid(),
            process.survived_signals(),
            self._their_socket,
            self._their_lifeline,
            self._report,
            job,
        )
        name = f"{_NAME}-{self.worker}"
        child = context.Process(
            target=target, args=(handover,), name=name if self._method == "fork" else BlockingName(name), daemon=True
        )
        with contextlib.nullcontext() if self._method == "fork" else _without_mpi():
            # These helpers would inherit the mask below, or undo it.
            if self._method == "forkserver":
                multiprocessing.forkserver.ensure_running()
            elif self._method == "spawn":
                multiprocessing.resource_tracker.ensure_running()
            process.uninterrupted(lambda: self._launch(child, handover))

    def _launch(self, child: Any, handover: Handover) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, OUTSIDE_SIGNALS)  # which runs handlers, and so may raise
            forking.handover = handover if self._method == "fork" else None
            child.start()
            self._adopt(child, handover)
        finally:
            forking.handover = None
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _adopt(self, child: Any, handover: Handover) -> None:
        self._process, self.pid = child, child.pid
        # At exit, multiprocessing would signal the child and wait for ever, even from a fork of this process.
        multiprocessing.process._children.discard(child)  # type: ignore[attr-defined]
        try:
            self.handle = descriptor.process_handle(self.pid)
        except OSError as error:
            # Any other error means a kernel or a sandbox without pidfds.
            self._exited = isinstance(error, ProcessLookupError)
        with contextlib.suppress(ProcessLookupError):
            process.arm_lifeline(self._their_lifeline, self.pid)  # the child may be a while importing
        self._their_socket.close()
        self._their_lifeline.close()
        if isinstance(handover.job, descriptor.Descriptor):
            handover.job.close()

    def exited(self) -> bool:
        """Never `is_alive()`, which stays true for ever if SIGCHLD is ignored."""
        if not self._exited:
            self._exited = not self.pid or self._has_exited()
        return self._exited

    def _has_exited(self) -> bool:
        if self.handle is not None and self.handle.intact():
            return bool(wait((self.handle,), 0))
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        if self._method != "forkserver":  # it was our child, so someone has collected it
            return True
        try:
            os.kill(self.pid, 0)
        except OSError:
            return True
        return False

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if self.exited():
                return
            if self.handle is not None and self.handle.intact():
                process.signal_through(self.handle, number)
            else:
                os.kill(self.pid, number)

    def status(self) -> tuple[int | None, int | None]:
        """The signal and the exit code of a process that has exited. Also collects it."""
        if self._process is None:
            return None, None
        if self._method == "forkserver":
            self._process.join(0.05)  # the server has to collect it first
        code = self._process.exitcode
        if code is None or (code == 255 and self._method == "forkserver"):  # the server itself has died
            return self.board.signal or None, None
        return (-code, None) if code < 0 else (None, code)

    def last_words(self) -> str:
        """What the worker has written after its board since the last call."""
        if not self._report.intact():
            return ""
        text = os.pread(self._report.fd, _STACK_BYTES, self._stack_start)
        self._stack_start = os.fstat(self._report.fd).st_size
        return text.decode(errors="replace").rstrip()

    def ask_for_stack(self) -> str:
        """Works even while the worker is in C with the GIL held."""
        if self.board.stage == Stage.STARTING or not self._report.intact():
            return ""
        self.send_signal(STACK_SIGNAL)
        size, deadline = self._stack_start, time.monotonic() + _STACK_WAIT
        while time.monotonic() < deadline:
            time.sleep(0.01)
            before, size = size, os.fstat(self._report.fd).st_size
            if before == size > self._stack_start:
                break
        return self.last_words()

    def release(self) -> None:
        """Closes our descriptors. Closing the lifeline kills the worker, if nothing else has."""
        self.channel.close()
        for file in self._their_socket, self._their_lifeline, self._report, self.handle, self._lifeline:
            if file is not None:
                file.close()
        if self._process is not None and self.exited():
            self.status()
            with contextlib.suppress(OSError):
                self._process._popen.close()
            self._process = None


def wait_for_exit(processes: list[WorkerProcess], deadline: float) -> list[WorkerProcess]:
    """Returns those that are still running at the deadline."""
    while (running := [p for p in processes if not p.exited()]) and (left := deadline - time.monotonic()) > 0:
        handles = tuple(p.handle for p in running if p.handle is not None and p.handle.intact())
        wait(handles, left if len(handles) == len(running) else min(left, 0.002))
    return running


@contextlib.contextmanager
def _without_mpi() -> Iterator[None]:
    """A fresh interpreter imports the main module, and would abort in MPI_Init."""
    name = "MPI4PY_RC_INITIALIZE"
    if "mpi4py" not in sys.modules or name in os.environ:
        yield
        return
    os.environ[name] = "0"
    try:
        yield
    finally:
        os.environ.pop(name, None)
