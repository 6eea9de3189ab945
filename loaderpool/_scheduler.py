"""Decides which worker makes a batch, and which batch is delivered next. It does no I/O."""

from collections import deque

from loaderpool._protocol import Task


class Scheduler:
    """The tasks of one epoch, from `add` to `pop`.

    At most `window` tasks are undelivered. Unbalanced, they go round the workers in turn, as in torch.
    Balanced, each goes to the least busy worker, and `stretch` widens the window so that finished
    batches can gather behind a slow one, for as long as they cost less than `budget` together.
    """

    def __init__(
        self, workers: int, depth: int, *, balanced: bool, in_order: bool, budget: int = 0, turn: int = 0
    ) -> None:
        self._depth = depth
        self._balanced = balanced
        self._in_order = in_order
        self._budget = budget
        self._turn = turn
        self._base = self._window = workers * depth
        self._queues: list[deque[Task]] = [deque() for _ in range(workers)]  # sent and not yet answered
        self._loads = [0] * workers
        self._retired: set[int] = set()
        self._line: deque[Task] = deque()  # in order of delivery
        self._gathered = 0
        self.undelivered = 0

    def pick(self) -> int | None:
        """The worker that should get one more task, if any should."""
        if self.undelivered >= self._base and (self.undelivered >= self._window or self._gathered >= self._budget):
            return None
        loads, worker = self._loads, self._turn
        if self._retired:
            active = [w for w in [*range(worker, len(loads)), *range(worker)] if w not in self._retired]
            if self._balanced:
                active.sort(key=loads.__getitem__)
            return active[0] if active else None
        if not self._balanced or not loads[worker]:
            return worker
        least = min(loads)
        if least >= self._depth:
            return None
        return worker if loads[worker] == least else loads.index(least)

    def add(self, task: Task, worker: int) -> None:
        task.worker = worker
        self._queues[worker].append(task)
        self._loads[worker] += 1
        self._turn = (worker + 1) % len(self._loads)
        self.undelivered += 1
        if self._in_order:
            self._line.append(task)

    def finish(self, worker: int, number: int, reply: object, cost: int) -> Task:
        queue = self._queues[worker]
        if not queue or queue[0].number != number:
            raise RuntimeError(f"DataLoader worker {worker} answered for batch {number}, which it wasn't given")
        task = queue.popleft()
        task.reply, task.cost = reply, cost
        self._loads[worker] -= 1
        self._gathered += cost
        if not self._in_order:
            self._line.append(task)
        return task

    def pop(self) -> Task | None:
        """The next task to deliver, if it is finished."""
        line = self._line
        if not line or line[0].reply is None:
            return None
        task = line.popleft()
        self._gathered -= task.cost
        self.undelivered -= 1
        return task

    def stretch(self) -> None:
        """Called when the loop has to wait: makes room for a task for each worker that has none."""
        if self._gathered < self._budget and self.undelivered >= self._window:
            self._window += self._loads.count(0)

    def retire(self, worker: int) -> None:
        self._retired.add(worker)

    def unanswered(self, worker: int) -> list[Task]:
        return list(self._queues[worker])

    def awaited(self) -> int | None:
        """The worker that holds the oldest unfinished task."""
        return min(((queue[0].number, w) for w, queue in enumerate(self._queues) if queue), default=(0, None))[1]
