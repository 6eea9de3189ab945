"""Which epoch is next, from the loader's own count and from what its samplers are told.

The counter's state is `next`. That epoch is *counted*, or *named* by the user, and may *resume* from a loaded position.

| Event                                              | Method       | `next` becomes                                  |
|----------------------------------------------------|--------------|-------------------------------------------------|
| An epoch opens                                     | `opening`    | The one after it, counted                       |
| A state is loaded                                  | `load`       | Its epoch, resumed; or the one that it leads to |
| `loader.set_epoch(n)`                              | `set_epoch`  | n, named; resumed if a loaded state is in n     |
| `set_epoch(n)` on our own sampler, or on a `Mix`   | `upcoming`   | n, named; resumed if a loaded state is in n     |
| Another sampler's epoch becomes the loaded state's | `upcoming`   | The state's epoch, named and resumed            |
| Another sampler's epoch goes back to n             | `upcoming`   | n, named                                        |
| Another sampler's epoch goes forward to n          | `upcoming`   | n, or `unused` if that is later; named          |
| A framework begins its epoch n                     | `follow`     | n, named, unless a loaded state leads to n      |
| A framework sets our sampler to an epoch before    | `keep_ahead` | `unused`, named                                 |

Samplers don't call us, so `upcoming` finds those events by comparing their epoch with the one that `accept` last saw.
If a loaded state has no sampler's epoch, going back or forward to its epoch resumes it too. `Tracker` also sets `next`:
to the epoch after one that it has confirmed, and back to one that failed to start.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from loaderpool._datasets import as_mix, tell_dataset
from loaderpool._marks import stateful

from .checkpoint import Checkpoint
from .sampler_chain import SamplerChain, SamplerEpoch


@dataclass(frozen=True, eq=False)
class Upcoming:
    epoch: int
    named: bool = False  # the user asked for this epoch
    loaded: Checkpoint | None = None  # the state that it follows, even if that is in another epoch
    resumed: Checkpoint | None = None  # the same, if it goes on from that position
    tell_workers: bool = False  # the dataset has been told an epoch, and the workers' copies haven't


class EpochCounter:
    """Each iterator is the next epoch, unless the user has since named one or loaded a state."""

    def __init__(self) -> None:
        self.next = Upcoming(0)
        self.unused = 0  # the epoch after the last that gave a batch
        self.last_whole: int | None = None  # the samplers' epoch in the last pass that ran to its end
        self.sampler_counts = True  # see Checkpoint
        self._seen = SamplerEpoch(0)
        self._told: int | None = None
        self._mix_asked = 0  # how often its set_epoch had been called
        self._owed: int | None = None  # to the samplers, by a loaded state

    def sampler_epoch(self, samplers: SamplerChain) -> int | None:
        return self._told if samplers.hides_epoch else samplers.epoch

    def dataset_epoch(self, dataset: Any) -> int | None:
        """None if this loader has never told it one. The user may have done so since."""
        if self._told is None or not hasattr(dataset, "set_epoch") or as_mix(dataset):
            return None
        return self._told if (own := stateful.epoch_of(dataset)) is None else own

    def set_epoch(self, samplers: SamplerChain, dataset: Any, epoch: int) -> None:
        samplers.tell(epoch)
        tell_dataset(dataset, epoch)
        if samplers.mix is not None:
            self._mix_asked = samplers.mix._asked[0]
        self._told = epoch
        self.name(samplers, epoch, tell_workers=True)

    def name(self, samplers: SamplerChain, epoch: int, resume: bool = True, tell_workers: bool = False) -> None:
        loaded, self._owed = self.next.loaded, None
        resumed = loaded if resume and loaded and loaded.epoch == epoch and loaded.next_epoch is None else None
        self.next = Upcoming(epoch, True, loaded, resumed, tell_workers or self.next.tell_workers)
        self.accept(samplers)

    def follow(self, samplers: SamplerChain, epoch: int) -> None:
        """Takes the epoch that a framework has just told the samplers, unless a loaded state already leads there."""
        self._owed = None
        self.accept(samplers)
        if self.next.loaded is None or epoch != self.next.loaded.following:
            self.name(samplers, epoch)

    def keep_ahead(self, samplers: SamplerChain) -> None:
        """Undoes a framework's call of our own sampler's set_epoch, if that epoch has been used."""
        upcoming = self.upcoming(samplers)
        if upcoming.named and not upcoming.tell_workers and upcoming.epoch < self.unused:
            self.name(samplers, self.unused)

    def load(self, samplers: SamplerChain, dataset: Any, loaded: Checkpoint, counted_to: int | None) -> None:
        """`counted_to` is the samplers' epoch after they were read to the end of the state's."""
        position = loaded.position

        def restored(saved: int | None, now: int | None) -> int | None:
            # After a finished epoch, the user may already have moved on.
            return max(saved, now) if position.finished and saved is not None and now is not None else saved

        known = position.next_sampler_epoch, counted_to, loaded.sampler_epoch
        epoch = restored(next((each for each in known if each is not None), None), self.sampler_epoch(samplers))
        # Format 2 may have another number of the sampler's.
        if samplers.hides_epoch and (epoch or 0) > loaded.following:
            epoch = None
        # A loop may start again at the finished epoch. Its set_epoch is only seen if we haven't set that number.
        names_it = loaded.sampler_counts and epoch == loaded.sampler_epoch and not samplers.hides_epoch
        waits, self.sampler_counts = names_it and position.finished and loaded.next_epoch is None, loaded.sampler_counts
        self._owed = epoch if waits else None
        samplers.restore(None if waits else epoch)
        told = restored(loaded.dataset_epoch, self.dataset_epoch(dataset))
        if samplers.mix is not None:
            self._mix_asked, told = samplers.mix._asked[0], None
        elif told is not None:
            tell_dataset(dataset, told)
        self._told = told if told is not None or not samplers.hides_epoch else epoch
        self.last_whole = loaded.sampler_epoch if position.finished else None
        self.unused = loaded.epoch + (position.finished or position.under_way)
        self.next = Upcoming(loaded.following, False, loaded, loaded if loaded.goes_on else None, told is not None)
        self.accept(samplers)

    def note_pass(self, upcoming: Upcoming, sampler_epoch: int | None) -> None:
        """It has given its first batch."""
        self.unused = upcoming.epoch + 1
        self.sampler_counts &= upcoming.resumed is not None or sampler_epoch is None or sampler_epoch != self.last_whole

    def accept(self, samplers: SamplerChain) -> None:
        """Remembers the samplers' epoch, so that the loader's own change isn't mistaken for a set_epoch."""
        self._seen = samplers.read() or self._seen

    def upcoming(self, samplers: SamplerChain) -> Upcoming:
        """A change in a sampler's epoch names that epoch, and so does any set_epoch of our own sampler."""
        if (mix := samplers.mix) is not None and mix._asked[0] != self._mix_asked:
            self.set_epoch(samplers, mix, mix._asked[1])
        now, loaded = samplers.read(), self.next.loaded
        if now is None or now[:2] == self._seen[:2]:
            return self.next
        if now.is_ours:
            self.name(samplers, now.epoch)
        elif loaded is not None and now.epoch == loaded.sampler_epoch:
            self.name(samplers, loaded.epoch)
        else:
            # Our count may have run ahead of the sampler's. Going forward must never repeat draws.
            goes_back = now.epoch < (self._seen.epoch if self._owed is None else self._owed)
            epoch = max(now.epoch, 0 if goes_back else self.unused)
            self.name(samplers, epoch, resume=loaded is not None and loaded.sampler_epoch is None)
        return self.next

    @contextmanager
    def opening(self, samplers: SamplerChain) -> Iterator[Upcoming]:
        """Moves on only if the block succeeds."""
        upcoming = self.upcoming(samplers)
        try:
            samplers.restore(self._owed)
            self._owed = None
            yield upcoming
            self.next = Upcoming(upcoming.epoch + 1)
        finally:
            self.accept(samplers)
