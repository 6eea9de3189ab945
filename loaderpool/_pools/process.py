"""One worker process, as the main process sees it."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from loaderpool._compat import cpython
from loaderpool._errors import WorkerDiedError, ignoring
from loaderpool._native import board, descriptor, process
from loaderpool._native.channel import Channel, wait
from loaderpool._native.memory import Mapping
from loaderpool._protocol import Phase, Role, Task, WorkerSpec
from loaderpool._worker import OUTSIDE_SIGNALS, STACK_SIGNAL, BlockingName, Handover, TensorCopies, forking, main

from .collecting import collect_later
from .inheritance import ConnectionClaim
from .other_threads import OtherThreads
from .stacks import users_part
from .status import Exit, WorkerStatus

_NAME = "loaderpool-worker"
_MISSING_GUARD = 97  # the exit code of a worker that finds itself starting workers while it imports the main module
_SERVER = "MainProcess"  # the fork server has no name of its own
_SERVER_DIED = (
    "The fork server ended before it could start a DataLoader worker. Its reason should be on stderr.\n"
    "Under forkserver, the default since Python 3.14, it imports the main module: put the code that iterates under "
    '`if __name__ == "__main__":`, or use multiprocessing_context="fork".'
)
_STACK_WAIT = 0.25
_STACK_BYTES = 32 << 10
_EXIT_WAIT = 0.5  # how long after its socket closes a worker may take to exit


class WorkerProcess:
    """Its descriptors exist from construction on, so `release` can clean up after a start that failed.

    Any thread may ask whether it has exited, even while another releases it.
    """

    def __init__(self, worker: int, role: Role, unanswered: deque[tuple[int, Task]]) -> None:
        self.worker = worker
        self.unanswered = unanswered  # its link's, to say which task it is at
        self._role = role
        self._exit_code: int | None = None
        self.pid = 0
        self.pidfd: descriptor.Descriptor | None = None  # where the kernel has them
        self._process: Any = None
        self._collecting = threading.RLock()  # an exit status can be read only once, and several threads may ask
        self._exited = False
        self._method = ""
        self._claim = ConnectionClaim()
        self._other_threads: OtherThreads | None = None
        self._stack_start = board.SIZE
        opened: list[descriptor.Descriptor] = []
        try:
            opened += descriptor.socket_pair()
            opened += descriptor.pipe_pair()
            opened.append(descriptor.memory_file(b"loaderpool-board"))
            ours, self._their_socket, self._their_lifeline, self._lifeline, self._report = opened
            os.ftruncate(self._report.fd, board.SIZE)
            self.board = board.Board(Mapping(self._report))
        except OSError:
            for file in opened:  # or the traceback would keep them open
                file.close()
            raise
        self.channel = Channel(ours, blocking=False)

    def start(
        self,
        context: Any,
        spec: WorkerSpec,
        shared_memory: Any,
        copies: TensorCopies | None = None,
        replaces: bool = False,
    ) -> None:
        if cpython.is_importing_main() and multiprocessing.current_process().name.startswith(_NAME):
            os._exit(_MISSING_GUARD)
        self._method = context.get_start_method()
        if self._method != "fork" and cpython.is_importing_main() and multiprocessing.current_process().name == _SERVER:
            sys.exit("The fork server stops: the main module starts a loader's workers while it is being imported.")
        files = self._their_socket, self._their_lifeline, self._report
        values = self.worker, self._method, os.getpid(), process.survived_signals(), shared_memory
        handover = Handover(*values, self._claim.inherit(spec, self._method, replaces), *files, spec, copies)
        name = f"{_NAME}-{self.worker}"
        child = context.Process(
            target=main, args=(handover,), name=name if self._method == "fork" else BlockingName(name), daemon=True
        )
        with contextlib.nullcontext() if self._method == "fork" else _without_mpi():
            # These helpers would inherit the mask below, or undo it.
            if self._method == "forkserver":
                multiprocessing.forkserver.ensure_running()
            elif self._method == "spawn":
                multiprocessing.resource_tracker.ensure_running()
            process.with_signals_held(lambda: self._launch(child, handover))

    def _launch(self, child: Any, handover: Handover) -> None:
        """No signal handler may run here: Python's fork hooks would swallow what it raises."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, OUTSIDE_SIGNALS)
        try:
            forking.handover = handover if self._method == "fork" else None
            child.start()
            self._adopt(child, handover)
        except (ConnectionError, EOFError):
            if self._method != "forkserver":
                raise
            raise WorkerDiedError(_SERVER_DIED, worker_id=self.worker) from None
        finally:
            forking.handover = handover.pickled = None
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _adopt(self, child: Any, handover: Handover) -> None:
        self._process, self.pid = child, child.pid
        cpython.disown(child)
        self._other_threads = OtherThreads() if self._method == "fork" else None
        try:
            self.pidfd = descriptor.process_handle(self.pid)
        except OSError as error:
            # Any other error means a kernel or a sandbox without pidfds.
            self._exited = isinstance(error, ProcessLookupError)
        with contextlib.suppress(ProcessLookupError):
            process.arm_lifeline(self._their_lifeline, self.pid)  # the child may be a while importing
        self._their_socket.close()
        self._their_lifeline.close()
        if isinstance(handover.spec, descriptor.Descriptor):
            handover.spec.close()

    def exited(self) -> bool:
        """Never `is_alive()`, which stays true for ever if SIGCHLD is ignored."""
        if not self.pid:
            return True  # for now: it may yet be started
        if not self._exited and (self.board.finished or self._has_exited()):
            self._exited = True
        return self._exited

    def exit_signs(self) -> tuple[descriptor.Descriptor, ...]:
        """What to wait on for `exited`. The lifeline ends first, unless the dataset has closed it long before."""
        if self.pidfd is None or not self.pidfd.intact():
            return ()
        return (
            (self.pidfd, self._lifeline)
            if self._lifeline.intact() and not wait((self._lifeline,), 0)
            else (self.pidfd,)
        )

    def _has_exited(self) -> bool:
        if self.pidfd is not None and self.pidfd.intact():
            exited = bool(wait((self.pidfd,), 0))
            if exited or self.pidfd.intact():  # or else another thread has just released it
                return exited
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        if self._method != "forkserver":  # it was our child, so someone has collected it
            return True
        try:
            os.kill(self.pid, 0)
        except (ProcessLookupError, PermissionError):
            return True
        return False

    def send_signal(self, number: int) -> None:
        with ignoring(OSError):
            if self.exited():
                return
            if self.pidfd is not None and self.pidfd.intact():
                process.signal_through(self.pidfd, number)
            else:
                os.kill(self.pid, number)

    def status(self) -> WorkerStatus:
        seen = self._role, self.board.read(), self.unanswered
        return WorkerStatus.of(self.worker, self.pid, *seen, forked_beside=self._other_threads)

    def exit_code(self) -> int | None:
        """As multiprocessing gives it. Also collects the process."""
        if self.board.finished:
            return 0
        with self._collecting:
            if self._process is not None and self.exited():
                if self._method == "forkserver":
                    self._process.join(0.05)  # the server has to collect it first
                code = self._process.exitcode
                unknown = code is None or (code == 255 and self._method == "forkserver")  # the server itself has died
                self._exit_code = (-self.board.signal or None) if unknown else code
        return self._exit_code

    def describe_exit(self) -> Exit:
        # A worker that has hung up and lives on has had its socket closed under it.
        lives_on = bool(wait_for_exit([self], time.monotonic() + _EXIT_WAIT))
        if (lives_on and not self.board.signal) or self.board.lost_socket:
            return Exit(lost_socket=True, stack=users_part(self._read_report()))
        code = -self.board.signal if lives_on else self.exit_code()
        stack = users_part(self._read_report())
        if code is not None and code < 0:
            return Exit(signal=-code, stack=stack)
        return Exit(code=code, missing_guard=code == _MISSING_GUARD, stack=stack)

    def _read_report(self) -> str:
        """What the worker has written after its board since the last call."""
        if not self._report.intact():
            return ""
        text = os.pread(self._report.fd, _STACK_BYTES, self._stack_start)
        self._stack_start = os.fstat(self._report.fd).st_size
        return text.decode(errors="replace").partition("\nExtension modules: ")[0].rstrip()

    def ask_for_stack(self, insist: bool) -> str:
        """A thread of the worker's answers if it can get the GIL. If not, insisting interrupts the one that has it."""
        self._read_report()
        if self.board.phase == Phase.STARTING or not self._report.intact() or self.exited():
            return ""
        with ignoring(OSError):
            process.signal_thread(self.pid, self.board.reporter, STACK_SIGNAL)
        if not (stack := self._await_report()) and insist and not self.exited():
            with ignoring(OSError):
                process.signal_thread(self.pid, self.pid, STACK_SIGNAL)
            stack = self._await_report()
        return users_part(stack)

    def _await_report(self) -> str:
        size, deadline = self._stack_start, time.monotonic() + _STACK_WAIT
        while time.monotonic() < deadline:
            time.sleep(0.01)
            before, size = size, os.fstat(self._report.fd).st_size
            if before == size > self._stack_start:
                break
        return self._read_report()

    def release(self) -> None:
        """Closes our descriptors. Closing the lifeline kills the worker, if nothing else has."""
        self._claim.let_go()
        self.channel.close()
        self.unanswered.clear()
        for file in self._their_socket, self._their_lifeline, self._report, self.pidfd, self._lifeline:
            if file is not None:
                file.close()
        with self._collecting:
            if self._process is not None and self.exited():
                collect_later(self.pid) if self.board.finished else self.exit_code()
                cpython.close_pipes(self._process)
                self._process = None


class ProcessHandle:
    """What programs use of the processes in a torch iterator's `_workers`."""

    daemon = True

    def __init__(self, process: WorkerProcess) -> None:
        self._process, self.pid, self.name = process, process.pid, f"{_NAME}-{process.worker}"

    @property
    def exitcode(self) -> int | None:
        return self._process.exit_code()

    def close(self) -> None:
        """The pool does that."""

    def is_alive(self) -> bool:
        return not self._process.exited()

    def join(self, timeout: float | None = None) -> None:
        wait_for_exit([self._process], time.monotonic() + (float("inf") if timeout is None else timeout))

    def terminate(self) -> None:
        self._process.board.request_stop()
        self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._process.send_signal(signal.SIGKILL)


def wait_for_exit(processes: list[WorkerProcess], deadline: float) -> list[WorkerProcess]:
    """Returns those that are still running at the deadline."""
    while (running := [p for p in processes if not p.exited()]) and (left := deadline - time.monotonic()) > 0:
        with ignoring(OSError):  # other code may just have closed one of our descriptors
            signs = [process.exit_signs() for process in running]
            if not any(process.board.finished for process in running):
                wait(tuple(chain(*signs)), min(left, 1.0 if all(signs) else 0.002))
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
