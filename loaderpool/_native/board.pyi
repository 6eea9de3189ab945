from collections.abc import Callable, Iterator
from typing import Any, final

from loaderpool._native.memory import Region
from loaderpool._native.tripwire import Tripwire

SIZE: int
MAX_THREADS: int

class Abandoned(BaseException):
    """The main process no longer wants the task in hand."""

@final
class Board:
    steps: int
    reporter: int
    def __init__(self, shared: Region | None = None) -> None: ...
    @property
    def phase(self) -> int: ...
    def enter(self, phase: int) -> None: ...
    @property
    def stop(self) -> bool: ...
    @property
    def signal(self) -> int: ...
    @property
    def finished(self) -> bool: ...
    @property
    def lost_socket(self) -> bool: ...
    def check_owner(self) -> None:
        """Raises SystemExit in a fork of the worker that has strayed into our code, and would write on its slabs."""
    def request_stop(self) -> None: ...
    def abandon_before(self, generation: int) -> None: ...
    def start_task(self, generation: int, number: int) -> None: ...
    def report_lost_socket(self) -> None: ...
    def read(self) -> tuple[int, tuple[int, int], int, list[int]]:
        """The phase, the task's generation and number, the steps, and the offsets of the samples being fetched.

        After a crash, the offset is the crashed thread's if it had one.
        """

@final
class Lane:
    """One thread's place on the board. After an exception, `offset` names the sample that raised, or is -1."""

    offset: int
    slow_from: float
    fetching: float  # seconds spent in the dataset. The caller resets it
    taken: int  # the items that the latest `read_run` has got
    tripwire: Tripwire | None  # is checked before each batch and each sample
    def __init__(self, board: Board, slot: int) -> None: ...
    @property
    def slow(self) -> list[tuple[float, int]]:
        """Seconds and offset of each sample that took longer than `slow_from`, since `begin_batch`."""
    def begin_batch(self) -> None:
        """Forgets the batch before, which may have failed or been abandoned."""
    def fetch(self, dataset: Any, key: Any, offset: int) -> Any: ...
    def fetch_run(self, dataset: Any, keys: list[Any], add: Callable[[Any], object]) -> None: ...
    def read_run(self, iterator: Iterator[Any], count: int, add: Callable[[Any], object]) -> int:
        """Returns how many it read, which is less than `count` at the iterator's end."""
