from typing import final

from loaderpool._native.tasks import Reply, Task

@final
class Scheduler:
    """The tasks of one epoch, from `add` to `pop`.

    At most `workers * depth` tasks are undelivered. Unbalanced, they go round the workers in turn, as in torch.
    Balanced, each goes to the least busy worker, and `widen_window` widens that so that finished batches can gather
    behind a slow one, for as long as they cost less than `budget` together.
    """

    def __init__(
        self, workers: int, depth: int, *, balanced: bool, in_order: bool, budget: int = 0, turn: int = 0
    ) -> None: ...
    @property
    def undelivered(self) -> int: ...
    def pick(self) -> int:
        """The worker that should get one more task, or -1."""
    def add(self, task: Task, worker: int) -> None: ...
    def finish(self, reply: Reply) -> None: ...
    def pop(self) -> Task | None:
        """The next task to deliver, if it is finished."""
    def rest(self, worker: int) -> None:
        """It gets no task until one of its own has been put back."""
    def put_back(self, tasks: list[Task]) -> None:
        """Undoes the `pop` of each."""
    def following(self) -> Reply | None:
        """The reply that `pop` will give next, if it has come."""

    def set_depth(self, depth: int) -> None: ...
    def widen_window(self) -> None:
        """Called when the loop has to wait: makes room for a task for each worker that has none."""
    def retire(self, worker: int) -> None: ...
    def unfinished(self) -> list[Task]:
        """All that have been added and not popped."""
    def drop_finished(self) -> list[Reply]:
        """Forgets the tasks that are undelivered, and returns the replies that they have."""
    def awaited(self) -> int | None:
        """The worker that holds the oldest unfinished task."""
