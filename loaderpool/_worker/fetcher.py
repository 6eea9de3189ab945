"""What all ways of making a batch share. The same code runs in a worker and, without workers, in the loop."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from loaderpool._batch import Collator, Reserve
from loaderpool._compat import Known
from loaderpool._errors import add_note, explain_limit
from loaderpool._native.board import Board, Lane
from loaderpool._native.keys import derive
from loaderpool._protocol import EpochStart, Legacy, Notes, Phase, Task, WorkerSpec, activity
from loaderpool._random import OwnedGenerators, Seeder, generators

from . import connections

FETCH, COLLATE = int(Phase.FETCH), int(Phase.COLLATE)  # plain ints, for the hot path
_NO_DEBUGGER = (
    "breakpoint() can't read the keyboard in a worker. Use num_workers=0, or with a seed make the batch again under "
    "the debugger with loader.replay(epoch, number)."
)


class Fetcher(ABC):
    """`reserve` gives shared memory to collate into; None means that this is the main process."""

    is_worker = True  # as far as get_worker_info() and worker_init_fn go
    must_split = False  # every worker would deliver the same, unless the dataset asks which one it is in
    _passes = 0  # over a stream, with the same seeds

    def __init__(self, spec: WorkerSpec, board: Board, reserve: Reserve) -> None:
        self._spec = spec
        self._board = board
        self._reserve = reserve
        self._lane = Lane(board, 0)
        self._names: Sequence[Any] | None = None
        self._worker_key = 0
        self._worker_rng: np.random.Generator | None = None
        self.seeder = Seeder()
        # These describe the latest batch.
        self.samples = 0
        self.notes: Notes | None = None

    def begin(self, start: EpochStart) -> None:
        spec, self._seeds = self._spec, start.seeds
        is_new = not start.options.items() <= vars(spec.options).items()
        self._options = replace(spec.options, **start.options) if is_new else spec.options
        if start.seeds.repeatable or not self._worker_key:  # otherwise it runs on from epoch to epoch
            self.key_worker(start.seeds.base)
        self._collator = Collator(spec.options.collate_fn, spec.batched, start.seeds.repeatable, self._reserve)
        self._slowest = [0.0] * Notes.SLOWEST_KEPT
        self._lane.slow_from = 0.0

    @abstractmethod
    def load(self, task: Task, indices: Any) -> Any: ...

    def load_by_shortcut(self, task: Task, indices: Any) -> Any:
        """The same without any of the user's code, or None."""
        return None

    def take_fetch_ns(self) -> int:
        seconds, self._lane.fetching = self._lane.fetching, 0.0
        return int(seconds * 1e9)

    @abstractmethod
    def close(self) -> None:
        """Lets go of any threads and iterators."""

    @abstractmethod
    def rng(self) -> np.random.Generator:
        """What `loaderpool.rng()` gives just now."""

    def rng_for_other_threads(self) -> Any:
        return self.worker_rng

    def being_initialised(self, start: EpochStart) -> AbstractContextManager[None]:
        """As a worker starts, around any worker_init_fn."""
        return nullcontext()

    def being_told_the_epoch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def bequeath(self) -> Legacy:
        states = {name: access.get() for name, access in generators.global_generators().items()}
        return Legacy(states, OwnedGenerators(self._spec.roots).states(), self._worker_rng, self._passes)

    def inherit(self, legacy: Legacy) -> None:
        self._worker_rng, self._passes = legacy.rng, legacy.passes

    def repeat(self, indices: Any) -> None:  # noqa: B027
        """Makes a Legacy's first batch again, for what that does to the dataset."""

    def seed_framework(self) -> None:
        self.seeder.seed_framework()

    def _stream_number(self) -> int:
        return self._spec.id

    def key_worker(self, base_seed: int, for_init: bool = False) -> None:
        self._worker_key, self._worker_rng = derive(base_seed, self._stream_number(), for_init), None

    def worker_rng(self) -> np.random.Generator:
        if self._worker_rng is None:
            self._worker_rng = generators.generator_for(self._worker_key)
        return self._worker_rng

    def annotate(self, error: BaseException) -> BaseException:
        """Adds where the error happened."""
        offset = self._lane.offset if self._lane.offset >= 0 else None
        where = "the main process" if self._reserve is None else f"DataLoader worker process {self._spec.id}"
        if not any(str(note).endswith(f" in {where}.") for note in getattr(error, "__notes__", ())):
            doing = activity(self._board.phase, self._names, offset)
            add_note(error, f"Caught {type(error).__name__} {doing} in {where}.")
            explain_limit(error)
            connections.explain(error)
        if Known.DEBUGGER_QUIT.includes(error) and self._reserve is not None:
            add_note(error, _NO_DEBUGGER)
        return error

    def note(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes

    def _warn(self, message: str) -> None:
        self.note().warnings.append(message)

    def _note_slow(self, shift: int = 0) -> None:
        """Reports only what is among this worker's slowest so far, which is soon almost nothing."""
        for seconds, offset in sorted(self._lane.slow, reverse=True)[: len(self._slowest)]:
            if heapq.heappushpop(self._slowest, seconds) < seconds:
                self.note().slow.append((seconds, offset + shift))
        self._lane.slow_from = self._slowest[0]
