# cython: nonecheck=True
"""What all ways of making a batch share. It runs in a worker or in the loop, and is compiled."""

import heapq
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from loaderpool._batch import Collator, Reserve
from loaderpool._compat import Known
from loaderpool._errors import add_note, explain_limit
from loaderpool._native.board import Board, Lane
from loaderpool._native.keys import derive
from loaderpool._protocol import EpochStart, Notes, Phase, RngHandoff, Task, WorkerSpec, activity
from loaderpool._random import OwnedGenerators, Seeder, generators

from . import connections
from .shortcut import CheckedShortcut

FETCH, COLLATE = int(Phase.FETCH), int(Phase.COLLATE)  # an enum's members are slow to look up
_NO_DEBUGGER = (
    "breakpoint() can't read the keyboard in a worker. Use num_workers=0, or with a seed make the batch again under "
    "the debugger with loader.replay(epoch, number)."
)


class Fetcher:
    """`reserve` gives shared memory to collate into; None means that this is the main process.

    Its subclasses decide where the samples come from.
    """

    is_worker = True  # as far as get_worker_info() and worker_init_fn go
    must_split = False  # every worker would deliver the same, unless the dataset asks which one it is in

    def __init__(self, spec: WorkerSpec, board: Board, reserve: Reserve) -> None:
        self.spec = spec
        self.board = board
        self.reserve = reserve
        self.lane = Lane(board, 0)
        self.names: Any = None  # what messages call the samples of the batch in hand. A stream's have none
        self.epoch = self.worker_key = 0
        self.passes = 0  # over a stream, with the same seeds
        self._worker_rng: np.random.Generator | None = None
        self.seeder = Seeder()
        self.shortcut: CheckedShortcut | None = None
        # These describe the latest batch.
        self.samples = 0
        self.notes: Notes | None = None

    def begin(self, start: EpochStart) -> None:
        spec, self.seeds, self.epoch = self.spec, start.seeds, start.epoch
        is_new = not start.options.items() <= vars(spec.options).items()
        self.options = replace(spec.options, **start.options) if is_new else spec.options
        if start.seeds.repeatable or not self.worker_key:  # otherwise it runs on from epoch to epoch
            self.key_worker(start.seeds.base)
        self.collator = Collator(spec.options.collate_fn, spec.batched, start.seeds.repeatable, self.reserve)
        self._slowest = [0.0] * Notes.SLOWEST_KEPT
        self.lane.slow_from = 0.0

    def find_shortcuts(self, dataset: Any) -> None:
        """For this epoch. `dataset` is None for a stream."""
        self.drop_shortcut()
        if self.options.shortcuts:
            self.shortcut = CheckedShortcut(dataset, self.options, self.collator, self.reserve)

    def drop_shortcut(self) -> None:
        shortcut, self.shortcut = self.shortcut, None
        if shortcut is not None:
            shortcut.close()

    def load(self, task: Task, indices: Any) -> Any:
        """The task's batch."""
        raise NotImplementedError

    def load_by_shortcut(self, task: Task, indices: Any) -> Any:
        """The same without any of the user's code, or None."""
        return None

    def take_fetch_ns(self) -> int:
        seconds, self.lane.fetching = self.lane.fetching, 0.0
        return int(seconds * 1e9)

    def close(self) -> None:
        """Lets go of any threads and iterators."""

    def rng(self) -> np.random.Generator:
        """What `loaderpool.rng()` gives just now."""
        raise NotImplementedError

    def rng_for_other_threads(self) -> Any:
        return self.worker_rng

    def around_worker_init(self, start: EpochStart) -> AbstractContextManager[None]:
        """As a worker starts, around any worker_init_fn."""
        return nullcontext()

    def around_set_epoch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def save_rng(self) -> RngHandoff:
        states = {name: access.get() for name, access in generators.global_generators().items()}
        return RngHandoff(states, OwnedGenerators(self.spec.roots).states(), self._worker_rng, self.passes)

    def load_rng(self, handoff: RngHandoff) -> None:
        self._worker_rng, self.passes = handoff.rng, handoff.passes

    def repeat(self, indices: Any) -> None:
        """Makes an RngHandoff's first batch again, for what that does to the dataset."""

    def seed_framework(self) -> None:
        self.seeder.seed_framework()

    def stream_number(self) -> int:
        return self.spec.id

    def key_worker(self, base_seed: int, for_init: bool = False) -> None:
        self.worker_key, self._worker_rng = derive(base_seed, self.stream_number(), for_init), None

    def worker_rng(self) -> np.random.Generator:
        if self._worker_rng is None:
            self._worker_rng = generators.generator_for(self.worker_key)
        return self._worker_rng

    def annotate(self, error: BaseException) -> BaseException:
        """Adds where the error happened."""
        offset = self.lane.offset if self.lane.offset >= 0 else None
        where = "the main process" if self.reserve is None else f"DataLoader worker process {self.spec.id}"
        if not any(str(note).endswith(f" in {where}.") for note in getattr(error, "__notes__", ())):
            doing = activity(self.board.phase, self.names, offset)
            add_note(error, f"Caught {type(error).__name__} {doing} in {where}.")
            explain_limit(error)
            connections.explain(error)
        if Known.DEBUGGER_QUIT.includes(error) and self.reserve is not None:
            add_note(error, _NO_DEBUGGER)
        return error

    def note(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes

    def note_slow(self, shift: int = 0) -> None:
        """Reports only what is among this worker's slowest so far, which is soon almost nothing."""
        for seconds, offset in sorted(self.lane.slow, reverse=True)[: len(self._slowest)]:
            if heapq.heappushpop(self._slowest, seconds) < seconds:
                self.note().slow.append((seconds, offset + shift))
        self.lane.slow_from = self._slowest[0]
