"""Generators that a dataset or a collate_fn owns. Each worker gets a copy, which would give the same draws."""

import marshal
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from loaderpool._compat import Generator, framework
from loaderpool._objects import find

from . import generators
from .twisters import memory_of

_TWISTER_WORDS = 624
_numpy: Any = np.random


class _Python(Generator):
    def __init__(self, generator: random.Random) -> None:
        self._generator, self.memory = generator, memory_of(generator, random.Random.__base__)

    def get(self) -> Any:
        return random.Random.getstate(self._generator)

    def set(self, state: Any) -> None:
        random.Random.setstate(self._generator, state)

    def seed(self, key: int) -> None:
        self.set(random.Random(key).getstate())

    def marked(self, state: Any) -> Any:
        version, (first, *words), spare = state
        return version, (first ^ bool(words[-1]), *words), spare

    def is_just_seeded(self) -> bool:
        return bool(self.get()[1][-1] == _TWISTER_WORDS)


class _NumPy(Generator):
    def __init__(self, generator: Any) -> None:
        self._is_legacy = isinstance(generator, np.random.RandomState)
        self._bits = generator._bit_generator if self._is_legacy else generator.bit_generator
        self._access, self.memory = generators.access(generator), memory_of(self._bits, type(self._bits))

    def get(self) -> Any:
        assert self._access is not None
        return self._access.get()

    def set(self, state: Any) -> None:
        assert self._access is not None
        self._access.set(state)

    def seed(self, key: int) -> None:
        self.set(
            _NumPy((np.random.RandomState if self._is_legacy else np.random.Generator)(type(self._bits)(key))).get()
        )

    def marked(self, state: Any) -> Any:
        if "pos" not in state["state"]:
            return state | {"uinteger": state["uinteger"] ^ (not state["has_uint32"])}
        dtype, words = state["state"]["key"]
        first = np.frombuffer(words, dtype, 1) ^ np.uint32(bool(state["state"]["pos"]))
        return state | {"state": state["state"] | {"key": (dtype, first.tobytes() + words[first.nbytes :])}}

    def is_just_seeded(self) -> bool:
        return bool(self.get()["state"].get("pos") == _TWISTER_WORDS)


def as_generator(value: Any) -> Generator | None:
    """None for anything else, and for a global generator."""
    kind = type(value)
    if issubclass(kind, np.random.Generator | np.random.RandomState):
        bits = value._bit_generator
        is_known = type(bits).__module__.startswith("numpy.") and bits is not _numpy.get_bit_generator()
        return _NumPy(value) if is_known else None
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) or generators.is_global(value) else _Python(value)
    return framework().as_generator(value)


def digest_of_state(state: Any) -> int:
    return zlib.crc32(marshal.dumps(state, 2))


class OwnedGenerators:
    """Those that can be reached from `roots`, by their places."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.values = find(roots, as_generator)
        found = {place: as_generator(value) for place, value in self.values.items()}
        self.by_place = {place: each for place, each in found.items() if each is not None}

    def states(self) -> dict[str, Any]:
        return {place: each.get() for place, each in self.by_place.items()}

    def moved_since(self, states: dict[str, Any]) -> list[str]:
        return [place for place, each in self.by_place.items() if each.get() != states[place]]

    def restore(self, states: dict[str, Any]) -> None:
        for place in states.keys() & self.by_place.keys():
            self.by_place[place].set(states[place])

    @contextmanager
    def forgetting_those_touched(self) -> Iterator[None]:
        """By the block. The marks show even a generator that it has seeded to the very state that it had."""
        before = self.states()
        self.restore({place: self.by_place[place].marked(state) for place, state in before.items()})
        marked = self.states()
        yield
        for place in self.moved_since(marked):
            del self.by_place[place]
        self.restore(before)
