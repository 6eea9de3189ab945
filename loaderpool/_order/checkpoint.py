"""A loader's whole position, as typed values. `formats` turns it into plain data and back."""

from dataclasses import dataclass, field
from typing import Any

from loaderpool._marks import Draws, Mark


@dataclass(frozen=True)
class Identity:
    """What a position means nothing without."""

    mode: str  # "keyed" or "stock"
    kind: str  # "map", "stream" or "feed"
    shuffle: str  # "shuffled", "sequential" or "sampler"
    seed: int | None
    size: int | None  # the dataset's length when the epoch opened
    grown_to: int | None  # and when the state was taken, if that is more
    sampler_size: int | None
    batch_size: int | None
    drop_last: bool
    in_order: bool
    num_workers: int
    rank: int
    world_size: int
    one_order: bool = False  # the ranks divide one sampler's or Feed's order, so the position is that of them all
    mixture: dict[str, Any] | None = None  # a Mix's recipe


@dataclass(frozen=True)
class Position:
    """How far one epoch has been delivered."""

    finished: bool = False
    # Of a sampler or a Feed: all batches before the mark are delivered, and so are those in the spans ahead.
    mark: Mark = field(default_factory=Mark)
    ahead: tuple[tuple[int, int], ...] = ()
    next_sampler_epoch: int | None = None  # where a sampler that has ended left its own count
    # Of a stream: a mark for each worker, and whose turn is next.
    streams: tuple[Mark, ...] = ()
    turn: int = 0
    generators: Draws = field(default_factory=dict)  # that a sampler's next pass draws from, as they are now
    # Where ranks divide a sampler's or a Feed's batches: their steps, which `ahead` then counts too, and what those
    # have taken. That may end inside the batch after the mark.
    dealt: tuple[int, int] | None = None

    @property
    def batches(self) -> int:
        before = self.mark.batches if self.dealt is None else self.dealt[0]
        return before + sum(high - low for low, high in self.ahead) + sum(m.batches for m in self.streams)

    @property
    def under_way(self) -> bool:
        return not self.finished and self.batches > 0


@dataclass(frozen=True)
class Checkpoint:
    identity: Identity
    epoch: int
    sampler_epoch: int | None
    dataset_epoch: int | None
    base_seed: int | None
    position: Position
    next_epoch: int | None = None  # if the user has named another one since
    sampler_counts: bool = True  # each whole pass so far had another epoch of the sampler's

    @property
    def goes_on(self) -> bool:
        """Whether loading it leads back into its epoch."""
        return not self.position.finished and self.next_epoch is None

    @property
    def is_mid_epoch(self) -> bool:
        """Whether loading it leads to a later batch than an epoch's first."""
        return self.goes_on and self.position.under_way

    @property
    def following(self) -> int:
        """The epoch that comes after loading it."""
        return self.epoch + self.position.finished if self.next_epoch is None else self.next_epoch
