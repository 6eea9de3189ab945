"""The account of batches that have a number, so that any worker can make any of them. This file is compiled."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from loaderpool._errors import raise_if_from_handler
from loaderpool._marks import Mark
from loaderpool._native.ledger import Ledger
from loaderpool._protocol import Task

from .checkpoint import Position
from .source import EpochOrder

# A batch's indices, the names of its samples, the place of the first, and the mark after it.
Drawn = tuple[Any, Sequence[Any], int, Mark]


class NumberedOrder(EpochOrder):
    """It goes on from `start`, and leaves out the spans of batches that are `done`."""

    def __init__(self, start: Mark, done: Iterable[tuple[int, int]]) -> None:
        self._ledger = Ledger(start, sorted(span for span in done if span[0] < span[1]))
        self._waiting: dict[int, Mark] = self._ledger.waiting
        self.delivered = self._ledger.delivered  # type: ignore[method-assign]

    def pull(self) -> Task | None:
        try:
            while not self.exhausted:
                task = self._ledger.pull()
                if task is None:
                    drawn = self._draw(self._ledger.head)
                    if drawn is None:
                        break
                    task = self._ledger.enter(drawn)
                if task is not None:  # or else it was delivered before a resume
                    return task
        except Exception as error:
            raise_if_from_handler(error)
            self.error, self.exhausted = error, True
        return None

    @abstractmethod
    def _draw(self, head: Mark) -> Drawn | None:
        """The batch after `head`, where the ledger can't draw it by itself."""

    @abstractmethod
    def _is_last(self, mark: Mark) -> bool:
        """Whether it is known, without drawing, that no batch follows."""

    @property
    def finished(self) -> bool:
        return self.exhausted and not self._waiting and self.error is None

    def position(self, fresh: bool = False) -> Position:
        head, waiting = self._ledger.head, dict(self._waiting)
        ahead = [(low + 1, high) for low, high in pairwise([*waiting, head.batches]) if low + 1 < high]
        ahead += [(max(low, head.batches), high) for low, high in self._ledger.done if high > head.batches]
        finished = not waiting and (self.error is None if self.exhausted else self._is_last(head))
        return Position(finished, next(iter(waiting.values()), head), tuple(ahead))


class FinishedOrder(EpochOrder):
    """An epoch that was over when its state was taken."""

    exhausted = True

    def __init__(self, position: Position) -> None:
        self._position = position

    def pull(self) -> None:
        return None

    def position(self, fresh: bool = False) -> Position:
        return self._position

    def left_at(self) -> Mark:
        return self._position.mark
