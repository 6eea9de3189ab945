"""What an iterator is made from: the loader's settings at one moment, and what the loader keeps between iterators."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from loaderpool._batch import SlabCache
from loaderpool._compat import WeakBag
from loaderpool._errors import WarnOnce
from loaderpool._options import Options
from loaderpool._order import Randomness, Source, Tracker
from loaderpool._pools import Pool, wait_until_collected
from loaderpool._protocol import WorkerSpec

from .history import History
from .pipeline import Pipeline
from .stages import Stage
from .stats import Counters, Stats
from .transfer import Transfer


@dataclass(frozen=True)
class Plan:
    """Frameworks assign to a loader late, so each `iter()` makes a new one."""

    source: Source
    randomness: Randomness
    make_pool: Callable[[], Pool]
    make_stages: Callable[[], list[Stage]]  # called after the forks, since it may initialise an accelerator
    needs_framework: bool
    make_transfer: Callable[[], Transfer | None] = type(None)  # likewise

    def with_options(self, options: Options) -> "Plan":
        return replace(self, source=type(self.source)(replace(self.source.inputs, options=options)))

    @cached_property
    def specs(self) -> list[WorkerSpec]:
        source = self.source
        roles = [source.role] * source.options.makers + list(source.helpers)
        shared = source.dataset, source.options, source.inputs.batched, self.needs_framework
        return [WorkerSpec(worker, role, *shared) for worker, role in enumerate(roles)]


class BetweenIterators:
    """What a loader keeps from one iterator to the next. It refers to no iterator, so dropping one ends its workers."""

    def __init__(self, tracker: Tracker | None = None) -> None:
        self.tracker = tracker or Tracker()
        self.slabs = SlabCache()
        self.pipelines: WeakBag[Pipeline] = WeakBag()
        self.warn_once = WarnOnce()
        self.history = History()
        self.length_was_asked = False
        self.closes = 0
        self.gives_nothing = False  # while a framework makes an iterator that it will replace
        self.on_iter: Callable[[], None] | None = None
        self.counters = Counters()  # of the newest iterator

    def __reduce__(self) -> tuple[Any, ...]:
        return BetweenIterators, (copy.copy(self.tracker),)

    @contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        """What the block does to the dataset won't make persistent workers be replaced."""
        with ExitStack() as stack:
            for pipeline in self.pipelines:
                if pipeline.copies is not None and pipeline.reusable:
                    stack.enter_context(pipeline.copies.ignoring_changes())
            yield

    def make_current(self, current: Pipeline | None) -> None:
        for pipeline in self.pipelines:
            pipeline.is_current = pipeline is current

    def stats(self) -> Stats:
        return self.counters.freeze(self.slabs.shared_bytes())

    def close(self) -> None:
        self.closes += 1
        pipelines = list(self.pipelines)
        for pipeline in pipelines[1:]:  # so that all share one grace
            pipeline.close(wait=False)
        try:
            for pipeline in pipelines:
                pipeline.close()
        finally:
            wait_until_collected()
        self.counters.stop()
        self.slabs.clear()
