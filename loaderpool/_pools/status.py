"""What a worker is doing, and how it ended, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from loaderpool._errors import clean_index
from loaderpool._protocol import Phase, Role, Task, activity

from .other_threads import OtherThreads

Reading = tuple[int, tuple[int, int], int, list[int]]  # what a board's `read` gives


@dataclass(frozen=True)
class WorkerStatus:
    """What a worker is doing, or was doing when it died."""

    worker: int
    pid: int  # 0 until there is a process
    phase: int = Phase.IDLE
    activity: str = "between batches"
    steps: int = 0  # grows whenever it gets anywhere
    task: Task | None = None
    offset: int | None = None  # of the sample within the task, if there is exactly one
    index: Any = None
    forked_beside: OtherThreads | None = None  # those that the training process had then
    node: str = ""  # of a cluster

    @classmethod
    def of(
        cls, worker: int, pid: int, role: Role, reading: Reading, unanswered: Iterable[tuple[int, Task]], **more: Any
    ) -> "WorkerStatus":
        phase, current, steps, suspects = reading
        busy = Phase.FETCH <= phase <= Phase.PICKLE
        task = next((task for sent, task in list(unanswered) if busy and (sent, task.number) == current), None)
        names = task.names if task is not None else () if role is Role.INDEXED else None
        offset = suspects[0] if names is not None and len(suspects) == 1 and suspects[0] < len(names) else None
        index = None if names is None or offset is None else clean_index(names[offset])
        doing = activity(phase, names, offset) + role.title
        return cls(worker, pid, phase, doing, steps, task, offset, index, **more)

    @property
    def process(self) -> str:
        """How messages name it."""
        process = f"pid {self.pid}" if self.pid else "not started"
        return f"{process} on {self.node}" if self.node else process


@dataclass(frozen=True)
class Exit:
    signal: int | None = None
    code: int | None = None
    lost_socket: bool = False
    missing_guard: bool = False  # it began loading while it imported the main module
    stack: str = ""
    lost: str = ""  # why a cluster has lost it, with whatever was known of it
    accident: object = None  # the same for workers that were lost together, which counts as one restart
