"""`overlap_epochs`: the first tasks of the epoch that probably comes next, sent before anyone has asked for it.

That work is thrown away if the epoch, the dataset or an option then differs, or a state is loaded. Nothing starts
early while `set_epoch` is passed on to the dataset. An error waits for its own epoch.
"""

from itertools import islice
from typing import Any

from loaderpool._native.scheduler import Scheduler
from loaderpool._order import OpenEpoch
from loaderpool._pools import Pool
from loaderpool._protocol import EpochStart, Task, WorkerSpec


def _first_tasks(epoch: OpenEpoch) -> list[Task]:
    options = epoch.source.options
    tasks: list[Task] = list(islice(iter(epoch.order.pull, None), options.makers * options.prefetch))
    for number, task in enumerate(tasks):
        task.worker = number % options.makers
    return tasks


def _describe(epoch: OpenEpoch, starts: list[EpochStart], tasks: list[Task]) -> Any:
    """All that the workers are told, and whatever else the user may have changed."""
    work = [(task.number, task.place, list(task.names or ())) for task in tasks]
    return (
        epoch.size,
        epoch.upcoming.loaded is None,
        [vars(start) | {"seeds": vars(start.seeds)} for start in starts],
        work,
    )


class EarlyStart:
    def __init__(self, pool: Pool, guess: OpenEpoch) -> None:
        self._pool, self._tasks = pool, _first_tasks(guess)
        starts = [guess.start_for(worker) for worker in range(guess.source.options.makers)]
        self._described = _describe(guess, starts, self._tasks)
        pool.begin_early(starts, self._tasks)

    def keep_or_discard(
        self, epoch: OpenEpoch, specs: list[WorkerSpec], starts: list[EpochStart], scheduler: Scheduler
    ) -> list[Task]:
        """Begins `epoch`, with the early work if it is this epoch's. Returns the tasks that it has thrown away."""
        pool, tasks, unwanted = self._pool, _first_tasks(epoch), self._tasks
        if _describe(epoch, starts, tasks) == self._described:
            pool.keep_early()
            tasks, unwanted = self._tasks, []
        else:
            for worker in pool.discard_early(starts):
                pool.replace(specs[worker], starts[worker])
            for task in tasks:
                pool.submit(task.worker, task)
        for task in tasks:
            scheduler.add(task, task.worker)
        return unwanted
