"""The generators that a stream may draw from, so that it can be read again with the numbers that it had."""

import marshal
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from loaderpool._compat import Access, framework
from loaderpool._marks import Draws, Snapshot
from loaderpool._random import generators

States = dict[str, Any]  # by generator


class StreamDraws:
    """Of one pass, from before its `iter()`. `shared` says that the training loop draws from the same generators."""

    def __init__(self, rng: np.random.Generator, seeded: bool, shared: bool) -> None:
        own = generators.access(rng)
        assert own is not None
        self._own, self._seeded, self.shared = own, seeded, shared
        self._found = self._at_start = self.states()
        self._saved_start: States = {}  # from the run that this one resumes
        self._disturbed: set[str] = set()  # by the loop, in that run
        self._replayed: States = {}
        self.were_shared = False  # the stream has drawn from one of those too

    def _generators(self) -> dict[str, Access]:
        return generators.global_generators() | {"rng": self._own}

    def states(self) -> States:
        return {name: access.get() for name, access in self._generators().items()}

    def _set(self, states: States) -> None:
        for name, access in self._generators().items():
            if name in states:
                access.set(states[name])

    def _moved(self, states: States) -> list[str]:
        """A seed decides the global generators for each batch, so those needn't be recorded."""
        return [
            name for name in states if states[name] != self._at_start.get(name) and (name == "rng" or not self._seeded)
        ]

    def record(self, states: States) -> Draws:
        """Those that aren't as at the start."""
        return {name: Snapshot((states[name],)) for name in self._moved(states)}

    def record_start(self, now: States, known: Draws) -> Draws:
        """`known`, and how the generators started that have moved since."""
        return {name: Snapshot((self._at_start[name],)) for name in self._moved(now) if name in self._at_start} | known

    @staticmethod
    def digest(before: States, after: States) -> int:
        """Of what a read drew, or 0 if that was nothing."""
        moved = [(name, state) for name, state in after.items() if state != before.get(name)]
        return zlib.crc32(marshal.dumps(moved, 2)) | 1 if moved else 0

    def take_start(self, draws: Draws) -> None:
        self._saved_start = {name: state.value() for name, state in draws.items()}
        self._at_start = self._found | self._saved_start

    def _as_recorded(self, draws: Draws) -> States:
        return self._saved_start | {name: state.value() for name, state in draws.items()}

    def replay(self, draws: Draws, is_first: bool) -> None:
        states, now = self._as_recorded(draws), self.states()
        self._disturbed |= {name for name in states if not is_first and name != "rng" and states[name] != now.get(name)}
        self.were_shared |= self.shared and any(now.get(name) != self._replayed.get(name) for name in self._disturbed)
        self._replayed = now | states
        self._set(states)

    @staticmethod
    def seed(number: int) -> None:
        random.seed(number)
        np.random.seed(number)
        framework().seed(number)

    def restart(self) -> None:
        self._set(self._found)

    def end_replay(self, succeeded: bool) -> None:
        """A generator that the loop was drawing from too stays as the loop has it."""
        names = self._disturbed if succeeded else self._saved_start.keys() - {"rng"}
        self._set({name: state for name, state in self._found.items() if name in names and self.shared})

    @contextmanager
    def standing_in(self, draws: Draws) -> Iterator[None]:
        states = self._as_recorded(draws)
        loops = {name: access.get() for name, access in generators.global_generators().items() if name in states}
        try:
            self._set(states)
            yield
        finally:
            self._set(loops if self.shared else {})
