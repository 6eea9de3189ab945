from collections.abc import Callable
from typing import NoReturn, TypeVar

from loaderpool._native.board import Board
from loaderpool._native.descriptor import Descriptor

_T = TypeVar("_T")

def survived_signals() -> int: ...
def install_worker_handlers(board: Board, main_pid: int, survived: int) -> None: ...
def add_signal_stack() -> None: ...
def signal_through(handle: Descriptor, number: int) -> None: ...
def signal_thread(pid: int, thread: int, number: int) -> None: ...
def arm_lifeline(read_end: Descriptor, pid: int) -> None: ...
def announce_and_exit(board: Board, lifeline: Descriptor, code: int) -> NoReturn:
    """Like `os._exit`, but tells the main process first, which then needn't wait while the kernel frees the memory."""

def keep_heap() -> None: ...
def trim_heap() -> None: ...
def hold_interrupt() -> None: ...
def release_interrupt() -> None: ...
def interrupt_is_held() -> bool:
    """Whether a Ctrl-C is waiting for the release."""

def uninterrupted(action: Callable[[], _T]) -> _T:
    """Runs `action`. A Ctrl-C that comes meanwhile is raised afterwards."""

def with_signals_held(action: Callable[[], _T]) -> _T:
    """Runs `action`. No Python signal handler runs meanwhile: each runs afterwards."""

class Finalizer:
    """Runs `action`, uninterrupted, when it dies. The action must not refer to its owner.

    If it raises, as a signal handler can make it, it is run again, and the exception comes just after the finalizer.
    """

    def __init__(self, action: Callable[[], object]) -> None: ...
