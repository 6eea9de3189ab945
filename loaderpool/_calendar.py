"""Which epoch the next iterator is in."""

from dataclasses import dataclass

from loaderpool._state import State


@dataclass(frozen=True)
class Turn:
    epoch: int
    loaded: State | None = None  # the state that this turn follows, even if it is in another epoch
    named: bool = False  # the user asked for this epoch

    @property
    def resumed(self) -> State | None:
        """The state whose position this turn goes on from."""
        return self.loaded if self.loaded is not None and self.loaded.epoch == self.epoch else None


class Calendar:
    """Each turn is the next epoch, unless the user has since named one or loaded a state."""

    def __init__(self) -> None:
        self._following = 0
        self.named: int | None = None
        self.loaded: State | None = None
        self._seen = (0, 0)

    @property
    def overridden(self) -> bool:
        return self.named is not None or self.loaded is not None

    def name(self, epoch: int) -> None:
        self.named = epoch

    def load(self, state: State) -> None:
        self.named, self.loaded = None, state

    def notice(self, reading: tuple[int, int] | None) -> None:
        """Takes a change in the sampler's (epoch, number of requests) as naming that epoch."""
        if reading is not None and reading != self._seen:
            self.named = reading[0]
        self.overlook(reading)

    def overlook(self, reading: tuple[int, int] | None) -> None:
        """Accepts a change that wasn't the user's, or that a later word of theirs has overtaken."""
        self._seen = reading or self._seen

    def peek(self) -> Turn:
        if self.named is not None:
            return Turn(self.named, self.loaded, named=True)
        if self.loaded is not None:
            return Turn(self.loaded.epoch + self.loaded.finished, self.loaded)
        return Turn(self._following)

    def take(self) -> Turn:
        turn = self.peek()
        self._following, self.named, self.loaded = turn.epoch + 1, None, None
        return turn
