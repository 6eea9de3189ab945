"""A loader's options at one moment. Frameworks assign to a loader late, so each `iter()` reads them anew."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loaderpool._order import KeyedOrder, Layout
from loaderpool._pinning import Pinner
from loaderpool._protocol import Job, Kind
from loaderpool._samplers import sampler_chain
from loaderpool._state import Identity
from loaderpool._stateful import has_state


def length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


@dataclass
class Plan:
    job: Job
    sampler: Any  # gives indices if `group` is set, else what a task gets; None for streams and Feeds
    group: int | None
    shuffle: str
    seed: int | None
    rank: int
    world_size: int
    sharded: bool
    context: Any
    persistent: bool
    in_order: bool
    timeout: float
    max_restarts: int
    max_skips: int
    make_pinner: Callable[[], Pinner | None]
    draw_base_seed: Callable[[], int] | None = None  # stock mode's
    skip_batches: int = 0

    @cached_property
    def chain(self) -> list[Any]:
        return sampler_chain(self.sampler)

    @property
    def own_order(self) -> bool:
        """Whether any batch can be computed directly, with no sampler to read."""
        return isinstance(self.sampler, KeyedOrder) and (self.group is not None or not self.job.batched)

    @property
    def splits_ranks(self) -> bool:
        """Whether the sampler deals one order out to the ranks, which must then all draw the same."""
        names = "rank", "num_replicas", "process_index", "world_size"
        return any(hasattr(sampler, name) for sampler in self.chain for name in names)

    @property
    def starts_at_once(self) -> bool:
        """torch prefetches in iter(). Keyed mode waits where a late set_epoch would lose what was read."""
        if self.seed is None:
            return self.job.kind is not Kind.FEED
        return self.job.kind is Kind.MAP and not any(map(has_state, self.chain))

    def layout(self) -> Layout:
        shard = (self.rank, self.world_size) if self.sharded else (0, 1)
        return Layout(len(self.sampler), self.group or 1, self.job.drop_last, *shard)

    def batch_count(self) -> int:
        """Raises TypeError if the sampler or the stream is unsized."""
        if self.own_order:
            return self.layout().steps()
        size = len(self.sampler if self.job.kind is Kind.MAP else self.job.dataset)
        group = self.group if self.job.kind is Kind.MAP else self.job.batch_size
        return Layout(size, group, self.job.drop_last).steps() if group else size

    def identity(self) -> Identity:
        job = self.job
        return Identity(
            mode="stock" if self.seed is None else "keyed",
            kind=job.kind.value,
            shuffle=self.shuffle,
            seed=self.seed,
            size=length(job.dataset) if job.kind is Kind.MAP else None,
            sampler_size=length(self.sampler) if self.group else None,
            batch_size=job.batch_size,
            drop_last=job.drop_last,
            in_order=self.in_order,
            num_workers=job.num_workers,
            rank=self.rank,
            world_size=self.world_size,
        )
