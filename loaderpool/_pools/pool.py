"""What the pipeline needs of its workers, wherever they live."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from loaderpool._errors import show
from loaderpool._options import Options
from loaderpool._protocol import EpochStart, Reply, Task, WorkerSpec

from .status import Exit, WorkerStatus


class Inbox(Protocol):
    """Where replies come out. One thread at a time reads it, which needn't be the one that submits."""

    def wait(self, seconds: float) -> list[Any]:
        """Changes nothing, so an exception from a signal handler is harmless here."""

    def collect(self, ready: list[Any]) -> list[Reply]:
        """Takes what `wait` returned."""

    def wake(self) -> None:
        """Ends a `wait` on another thread."""


class Pool(ABC):
    """Workers, numbered from 0. Each answers its tasks in order, once each, or else its death is reported."""

    closed = False
    prefetches = True  # work goes on outside of `submit`
    survives_fork = False  # a forked child may go on using it
    budget = 0  # the total cost of the finished batches that may gather behind a slow one
    extra_tasks = 0  # in flight for each worker beyond prefetch_factor, where that changes no batch. It may vary

    @property
    @abstractmethod
    def inbox(self) -> Inbox: ...

    @abstractmethod
    def start(self, specs: Sequence[WorkerSpec]) -> None: ...

    @abstractmethod
    def begin(self, starts: Sequence[EpochStart]) -> None:
        """Starts an epoch. Replies from earlier ones are discarded."""

    @abstractmethod
    def submit(self, worker: int, task: Task) -> None: ...

    @abstractmethod
    def inspect(self, worker: int) -> WorkerStatus:
        """Doesn't disturb the worker."""

    @abstractmethod
    def close(self, wait: bool = True) -> None:
        """Running samples may finish. Without `wait` they do so in the background, and a later call waits for them."""

    def forks(self, options: Options) -> bool:
        """Whether its workers will share this process's pages until either writes on them."""
        return False

    def handles(self) -> list[Any]:
        """Objects like multiprocessing's Process."""
        return []

    def stack(self, worker: int, insist: bool) -> str:
        """The worker's Python stack, or "". Only `insist` may disturb the worker."""
        return ""

    # A pool that doesn't prefetch needs none of these.

    def begin_early(self, starts: Sequence[EpochStart], tasks: Sequence[Task]) -> None:
        """Queues the first tasks of the next epoch. What comes of them is held until the next epoch begins."""
        raise NotImplementedError

    def keep_early(self) -> None:
        """In place of `begin`: makes the early epoch the current one."""
        raise NotImplementedError

    def discard_early(self, starts: Sequence[EpochStart]) -> list[int]:
        """Like `begin`, but the workers that died of early tasks are returned, to be replaced, and not reported."""
        raise NotImplementedError

    # A pool whose workers can't die needs none of these.

    def kill(self, worker: int, seconds: float) -> bool:
        """Returns whether it died within `seconds`. Its death comes through the inbox like any other."""
        return False

    def exit_of(self, worker: int) -> Exit:
        return Exit()

    def replace(self, spec: WorkerSpec, start: EpochStart) -> None:
        """Starts a worker in place of a dead one, and gives it the tasks that were left unanswered."""
        raise NotImplementedError


class Cluster(ABC):
    """A loader's `cluster` argument: says where else its workers live."""

    @abstractmethod
    def _make_pool(self) -> Pool: ...


def check_cluster(cluster: Any, num_workers: Any) -> Cluster | None:
    if cluster is None:
        return None
    if not isinstance(cluster, Cluster):
        raise TypeError(f"cluster should be a loaderpool.ray.RayCluster, but got cluster={show(cluster)}")
    if isinstance(num_workers, str) or not num_workers:
        raise ValueError(f"cluster needs the number of workers to run there, but got num_workers={num_workers!r}")
    return cluster
