"""Stock mode: torch's draws, in torch's order, and what it takes to resume them.

After a resume, later epochs take their order from torch's generator if the program has restored or reseeded it.
Otherwise they go on from a private copy, which is exact as long as nothing else drew from it in the unbroken run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from loaderpool._compat import Access, Known, is_unpatched, load_framework
from loaderpool._errors import warn
from loaderpool._marks import Draws, Snapshot, Start
from loaderpool._native.keys import derive
from loaderpool._order import (
    FIRST,
    ITER,
    Checkpoint,
    EpochOrder,
    LogMaker,
    Position,
    Randomness,
    RngLog,
    Source,
    Upcoming,
)
from loaderpool._random import Seeds, generators

from ._samplers import draws_from_global

_T = TypeVar("_T")


class PrivateRng:
    """States that stand in for global generators while an action runs."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {}

    def run(self, action: Callable[[], _T]) -> _T:
        if not self.states:
            return action()
        real = generators.global_generators()
        outer = {name: real[name].get() for name in self.states}
        try:
            for name, state in self.states.items():
                real[name].set(state)
            return action()
        finally:
            for name, state in outer.items():
                self.states[name] = real[name].get()
                real[name].set(state)


def _torch_generator() -> Access:
    return load_framework().global_generators()["torch"]


class ResumedTorchRng(PrivateRng):
    """torch's generator as it was at the checkpoint, for the epochs after a resume.

    It gives way for good once the user restores or reseeds the real one.
    """

    _seed: int | None = None
    _saved = Snapshot((None,))  # kept, since its text is slow to make

    def load(self, saved: Snapshot | None) -> None:
        self.states, self._seed = {} if saved is None else {"torch": saved.value()}, torch.initial_seed()
        self.review()

    def review(self) -> None:
        if self.states and (torch.initial_seed() != self._seed or _torch_generator().get() == self.states["torch"]):
            self.states = {}

    def save(self) -> Snapshot:
        self.review()
        state = self.states.get("torch") or _torch_generator().get()
        if state != self._saved.value():
            self._saved = Snapshot((state,))
        return self._saved


class _StockLog(RngLog):
    """Also records the global generators that a sampler draws from as it starts, and replays them in private."""

    def __init__(self, source: Source, resumed: PrivateRng, start: Start) -> None:
        super().__init__(source.samplers, start)
        replays_globals = any("." not in key for key in start.draws)  # the samplers' own are named like "0.generator"
        self._private = PrivateRng() if replays_globals else resumed

    @property
    def leaves_reads_alone(self) -> bool:
        return not self._private.states

    def at_iter(self, action: Callable[[], object]) -> None:
        self._global_step(ITER, action)

    def read(self, number: int, first: bool, action: Callable[[], _T]) -> _T:
        return self._global_step(FIRST, action) if first else self._private.run(action)

    def _global_step(self, step: str, action: Callable[[], _T]) -> _T:
        real = self._drawn_from()
        for name in real:
            if saved := self._replay.get(f"{step}/{name}"):
                self._private.states[name] = saved.value()
        return self._private.run(lambda: self._step(step, action, real))

    def _drawn_from(self) -> dict[str, Access]:
        """The global generators that the sampler may use. Recording one takes longer than a small batch."""
        kind = type(sampler := self._samplers[0])
        if kind not in (SequentialSampler, RandomSampler) or not is_unpatched(sampler, "__iter__"):
            return generators.global_generators()
        return load_framework().global_generators() if kind is RandomSampler else {}


class StockRandomness(Randomness):
    mode = "stock"
    promises_resume = False

    def __init__(self, generator: torch.Generator | None, resumed: ResumedTorchRng) -> None:
        self._generator = generator
        self._resumed = resumed

    def starts_at_once(self, source: Source) -> bool:
        return not source.read_once

    def log(self, source: Source, start: Start) -> RngLog:
        return _StockLog(source, PrivateRng(), start)

    def open(
        self, source: Source, upcoming: Upcoming, running: Seeds | None, open_order: Callable[[LogMaker], EpochOrder]
    ) -> tuple[Seeds, EpochOrder]:
        self._resumed.review()
        log = partial(_StockLog, source, self._resumed)
        _warn_if_unchecked(source, upcoming.resumed)
        if seeds := running or _inherit_seeds(source, upcoming):
            return seeds, open_order(log)
        # torch calls iter(sampler), then draws the workers' seed, and with workers calls iter(sampler) again.
        sampler, workers = source.inputs.sampler, source.options.num_workers
        order = None if workers else open_order(log)
        if workers and sampler is not None and source.inputs.grouper is None:
            self._resumed.run(lambda: iter(sampler))
        base = self._resumed.run(lambda: int(torch.empty((), dtype=torch.int64).random_(generator=self._generator)))
        if self._resumed.states and source.rank:  # all ranks may have loaded one state
            base = derive(base, source.rank) >> 2
        return Seeds(base), order or open_order(log)

    def save(self, source: Source, position: Position) -> Draws:
        start = position.mark.anchor.start
        drew = start is not None and any(key.endswith("/torch") for key in start.draws)
        return {"torch": self._resumed.save()} if drew or any(map(draws_from_global, source.samplers)) else {}

    def load(self, checkpoint: Checkpoint) -> None:
        self._resumed.load(checkpoint.position.generators.get("torch"))


def _inherit_seeds(source: Source, upcoming: Upcoming) -> Seeds | None:
    """After a resume there must be no draw that the unbroken run didn't make."""
    saved = upcoming.loaded if source.options.persistent_workers else upcoming.resumed
    if saved is None or saved.base_seed is None:
        return None
    if upcoming.resumed and saved.position.streams:  # a stream's order may depend on the seed
        return Seeds(saved.base_seed)
    return Seeds(derive(saved.base_seed, saved.epoch, saved.position.mark.batches, source.rank) >> 2)


def _warn_if_unchecked(source: Source, resumed: Checkpoint | None) -> None:
    """A state from before format 3 has no checks, and only a new worker's generators can be seeded as they were."""
    if resumed is None or not resumed.position.under_way or Known.STREAM.includes(source.dataset):
        return
    read_forward = any(m.batches and not (m.ended or m.anchor.snapshot or m.checks) for m in resumed.position.streams)
    if read_forward and (not source.options.num_workers or (source.options.persistent_workers and resumed.epoch)):
        warn(
            "This stream resumes by being read again, but the global generators aren't as they were. If it shuffles "
            "with them, some items will repeat and others be lost. Set seed, or give it a state_dict()."
        )
