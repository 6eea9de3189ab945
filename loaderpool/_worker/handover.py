"""What a new worker is given, and how that crosses a fork or a spawn."""

import contextlib
import faulthandler
import gc
import operator
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from loaderpool._batch import blame, by_value
from loaderpool._compat import cpython
from loaderpool._native.descriptor import Descriptor, close_inherited, memory_file
from loaderpool._protocol import WorkerSpec

from .call import Call
from .main_module import MainModule
from .open_files import OpenFile
from .same_memory import SameMemory, TensorCopies
from .settings import Settings

# Blocked from before a worker exists until its handlers are in place.
OUTSIDE_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2})
STACK_SIGNAL = signal.SIGRTMIN + 9  # makes a worker write its Python stack


class Inherited(NamedTuple):
    """With None, the worker has to look itself: it was forked by the fork server."""

    files: list[OpenFile] | None  # that need an offset of their own
    connections: dict[int, int] | None  # to be closed


@dataclass
class Handover:
    worker: int
    start_method: str
    main_pid: int
    survived_signals: int
    shared_memory: Any  # the framework's
    inherited: Inherited
    socket: Descriptor
    lifeline: Descriptor
    report: Descriptor  # the board, followed by any stacks that the worker writes
    spec: WorkerSpec | Descriptor  # after a spawn, the file that holds its pickle
    copies: TensorCopies | None = None
    pickled: object = None  # what has to outlive the start

    def __reduce__(self) -> tuple[Any, ...]:
        # multiprocessing would write the spec into a pipe, and hang if the child died before reading it.
        # It is still pickled here, during the start, because locks and shared tensors allow no other time.
        assert isinstance(self.spec, WorkerSpec)
        self.spec, self.pickled = _write_spec(self.spec, self.start_method, self.copies or TensorCopies())
        handles = [DupFd(file.fd) for file in (self.socket, self.lifeline, self.report, self.spec)]
        values = self.worker, self.start_method, self.main_pid, self.survived_signals, self.shared_memory
        return _receive, ((*values, self.inherited), handles)

    def open_spec(self) -> WorkerSpec:
        if isinstance(self.spec, WorkerSpec):
            return self.spec
        with open(self.spec.fd, "rb", closefd=False) as file:
            file.seek(0)
            pickle.load(file).apply()
            spec: WorkerSpec = by_value.load_in_worker(file)
        self.spec.close()
        return spec


def _receive(values: tuple[int, str, int, int, Any, Any], handles: list[Any]) -> Handover:
    socket, lifeline, report, spec = (Descriptor(handle.detach()) for handle in handles)
    return Handover(*values, socket, lifeline, report, spec)


def _write_spec(spec: WorkerSpec, start_method: str, copies: TensorCopies) -> tuple[Descriptor, object]:
    spec = replace(spec, options=replace(spec.options, multiprocessing_context=None))
    file = memory_file(b"loaderpool-spec")
    needs, remedy = f"the {start_method} start method", ', or use multiprocessing_context="fork"'
    reduce = SameMemory(copies).reduce
    with (
        explaining_pickle(spec, partial(by_value.make_pickler, reduce_first=reduce), needs, remedy),
        open(file.fd, "wb", closefd=False) as out,
    ):
        pickle.dump(Settings(MainModule(spec.roots)), out)
        if loky := start_method.startswith("loky") and sys.modules.get(_loky_reduction()):
            loky.dump(spec, out)
            pickle.dump({}, out)
            return file, None
        pickled = by_value.dump_for_worker(spec, out, reduce)
        copies.flush()
        return file, pickled


@contextlib.contextmanager
def explaining_pickle(
    spec: WorkerSpec, make_pickler: Callable[..., Any], needs: str, remedy: str = ""
) -> Iterator[None]:
    """Turns a failure to pickle `spec` into an error that names the cause."""
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        roots = spec.roots | {"worker_init_fn": spec.options.worker_init_fn}
        where, culprit = blame(roots, spec, make_pickler)
        name = next(name for name in roots if name in where.partition(".")[0])
        raise pickle.PicklingError(
            f"The {name} can't be pickled, which {needs} needs. The cause is {where}, of type "
            f"{type(culprit).__name__}: {error}\nOpen files and connections in the worker{remedy}."
        ) from error


def _loky_reduction() -> str:
    """loky doesn't import the main module, and sends its classes by value. joblib has a copy of loky."""
    return type(get_spawning_popen()).__module__.rpartition(".")[0] + ".reduction"


class BlockingName(str):
    """A process name that blocks the outside signals where it is unpickled.

    A fork server's child doesn't get our signal mask, and its name is the only thing of ours that it
    reads before it imports the main module, which can take seconds.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        block = Call(signal.pthread_sigmask, int(signal.SIG_BLOCK), [int(number) for number in OUTSIDE_SIGNALS])
        return operator.getitem, ((block, self[:]), 1)


class _Forking(threading.local):
    handover: Handover | None = None


forking = _Forking()
in_worker = False


def after_fork() -> None:
    """In any forked child: closes our descriptors, except a new worker's own."""
    handover, forking.handover = forking.handover, None
    if handover is not None:
        # A collection would write on every inherited object, and might run the parent's finalizers.
        gc.freeze()
        cpython.keep_exit_functions()  # from Python 3.13 on, multiprocessing clears them next
    if in_worker:
        faulthandler.disable()  # its file is about to be closed
        faulthandler.unregister(STACK_SIGNAL)
    close_inherited(() if handover is None else (handover.socket, handover.lifeline, handover.report))
