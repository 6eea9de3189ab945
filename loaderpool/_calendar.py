"""Which epoch the next iterator is in."""

from dataclasses import dataclass

from loaderpool._samplers import Reading
from loaderpool._state import State


@dataclass(frozen=True)
class Turn:
    epoch: int
    loaded: State | None = None  # the state that this turn follows, even if it is in another epoch
    resumed: State | None = None  # the same, if this turn goes on from its position
    named: bool = False  # the user asked for this epoch
    dataset_epoch: int | None = None


class Calendar:
    """Each turn is the next epoch, unless the user has since named one or loaded a state."""

    def __init__(self) -> None:
        self._following = 0
        self._named: int | None = None
        self._afresh = False
        self._seen = (0, 0)
        self.loaded: State | None = None
        self.dataset_epoch: int | None = None  # told to the dataset, and not yet to the workers' copies

    @property
    def overridden(self) -> bool:
        return self._named is not None or self.loaded is not None

    def name(self, epoch: int) -> None:
        self._named, self._afresh = epoch, False

    def load(self, state: State) -> None:
        self._named, self._afresh, self.loaded = None, False, state

    def notice(self, reading: Reading | None) -> None:
        """Takes a change in the sampler's epoch as naming that epoch."""
        if reading is not None and (reading.epoch, reading.stamp) != self._seen:
            self.name(reading.epoch)
            # A peek at the loader moves our count and not the sampler's, so compare like with like.
            if not reading.own and self.loaded is not None and self.loaded.sampler_epoch is not None:
                self._afresh = reading.epoch != self.loaded.sampler_epoch
                self._named = reading.epoch if self._afresh else self.loaded.epoch
        self.overlook(reading)

    def overlook(self, reading: Reading | None) -> None:
        """Accepts a change that wasn't the user's, or that a later word of theirs has overtaken."""
        if reading is not None:
            self._seen = reading.epoch, reading.stamp

    def peek(self) -> Turn:
        loaded, epoch = self.loaded, self._named
        if epoch is None:
            epoch = self._following if loaded is None else loaded.epoch + loaded.finished
        resumed = loaded if loaded is not None and loaded.epoch == epoch and not self._afresh else None
        return Turn(epoch, loaded, resumed, self._named is not None, self.dataset_epoch)

    def take(self) -> Turn:
        turn = self.peek()
        self._following, self._afresh = turn.epoch + 1, False
        self._named = self.loaded = self.dataset_epoch = None
        return turn
