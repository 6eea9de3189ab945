"""What a new worker is given, and how that crosses a fork or a spawn."""

import faulthandler
import gc
import operator
import os
import pickle
import signal
import threading
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

from loaderpool._native.descriptor import Descriptor, close_inherited, memory_file
from loaderpool._protocol import Job

# Blocked from before a worker exists until its handlers are in place.
OUTSIDE_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2})
STACK_SIGNAL = signal.SIGRTMIN + 9  # makes a worker write its Python stack


@dataclass
class Handover:
    worker: int
    start_method: str
    main_pid: int
    survived_signals: int
    socket: Descriptor
    lifeline: Descriptor
    report: Descriptor  # the board, followed by any stacks that the worker writes
    job: Job | Descriptor  # after a spawn, the file that holds its pickle

    def __reduce__(self) -> tuple[Any, ...]:
        # multiprocessing would write the job into a pipe, and hang if the child died before reading it.
        # It is still pickled here, during the start, because locks and shared tensors allow no other time.
        assert isinstance(self.job, Job)
        self.job = _write_job(self.job, self.start_method)
        handles = [DupFd(file.fd) for file in (self.socket, self.lifeline, self.report, self.job)]
        return _receive, ((self.worker, self.start_method, self.main_pid, self.survived_signals), handles)

    def open_job(self) -> Job:
        if isinstance(self.job, Job):
            return self.job
        with open(self.job.fd, "rb", closefd=False) as file:
            file.seek(0)
            job: Job = pickle.load(file)
        self.job.close()
        return job


def _receive(values: tuple[int, str, int, int], handles: list[Any]) -> Handover:
    return Handover(*values, *(Descriptor(handle.detach()) for handle in handles))


def _write_job(job: Job, start_method: str) -> Descriptor:
    file = memory_file(b"loaderpool-job")
    try:
        with open(file.fd, "wb", closefd=False) as out:
            ForkingPickler(out, 4).dump(job)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        name = next((name for name in ("worker_init_fn", "collate_fn") if not _pickles(getattr(job, name))), "dataset")
        raise pickle.PicklingError(
            f"The {name} can't be pickled, which the {start_method} start method needs: {error}\n"
            "Define classes and functions at the top of a module and open files in the worker, or use "
            'multiprocessing_context="fork".'
        ) from error
    return file


def _pickles(value: object) -> bool:
    try:
        ForkingPickler.dumps(value)
    except Exception:
        return False
    return True


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class BlockingName(str):
    """A process name that blocks the outside signals where it is unpickled.

    A fork server's child doesn't get our signal mask, and its name is the only thing of ours that it
    reads before it imports the main module, which can take seconds.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        block = _Call(signal.pthread_sigmask, int(signal.SIG_BLOCK), [int(number) for number in OUTSIDE_SIGNALS])
        return operator.getitem, ((block, self[:]), 1)


class _Forking(threading.local):
    handover: Handover | None = None


forking = _Forking()
in_worker = False


def _after_fork() -> None:
    handover, forking.handover = forking.handover, None
    if handover is not None:
        # A collection would write on every inherited object, and might run the parent's finalizers.
        gc.freeze()
    if in_worker:
        faulthandler.disable()  # its file is about to be closed
        faulthandler.unregister(STACK_SIGNAL)
    close_inherited(() if handover is None else (handover.socket, handover.lifeline, handover.report))


os.register_at_fork(after_in_child=_after_fork)
