"""`rng()`, and seeding and preserving the global generators."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from loaderpool import _bridge
from loaderpool._native.keys import Permutation, derive


class _Scope(threading.local):
    source: Callable[[], np.random.Generator] | None = None


scope = _Scope()
# For threads that a dataset starts itself. Keyed samples have none, since it couldn't be repeatable.
any_thread: Callable[[], np.random.Generator] | None = None


def rng() -> np.random.Generator:
    """The NumPy generator of the sample, batch or worker that is being loaded. See docs/repeatability.md."""
    source = scope.source or any_thread
    if source is None:
        raise RuntimeError(
            "loaderpool.rng() works only in code that a loader calls: a dataset, a collate_fn or a worker_init_fn. "
            "Pass the generator on to threads of your own."
        )
    return source()


def generator_for(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key))


def seed_worker(base_seed: int, worker: int) -> None:
    """Seeds the global generators exactly as torch's workers do."""
    random.seed(base_seed + worker)
    np.random.seed(np.random.SeedSequence([worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))
    if torch := _bridge.hooks():
        torch.seed_worker(base_seed + worker)


class Seeder:
    """Seeds the global generators for each of a run of numbered steps."""

    def __init__(self, key: int) -> None:
        # NumPy and torch take 32 bits, where hashes would collide within one long epoch.
        # The libraries get different seeds because all three are the same Mersenne Twister.
        self._key = key
        self._numpy = Permutation(derive(key, 0, 1), 2**32)
        self._torch = Permutation(derive(key, 0, 2), 2**32)
        self._number = 0

    def seed(self, number: int) -> None:
        self._number = number & 0xFFFFFFFF
        random.seed(derive(self._key, 1, number))
        np.random.seed(self._numpy.at(self._number))
        self.seed_torch()

    def seed_torch(self) -> None:
        if torch := _bridge.hooks():
            torch.seed(self._torch.at(self._number))


class Access(NamedTuple):
    """Reads and sets a generator's state, as data that `==` can compare."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _numpy_access(get: Callable[[], Any], set_: Callable[[Any], object]) -> Access:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items()}
        return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value

    def rich(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rich(part) for key, part in value.items()}
        # The setters read element by element, which is far quicker from a list.
        return np.frombuffer(value[1], value[0]).tolist() if isinstance(value, tuple) else value

    return Access(lambda: plain(get()), lambda state: set_(rich(state)))


_GLOBALS = {
    "random": Access(random.getstate, random.setstate),
    "numpy": _numpy_access(lambda: np.random.get_state(legacy=False), np.random.set_state),
}


def global_generators() -> dict[str, Access]:
    torch = _bridge.hooks()
    return {**_GLOBALS, "torch": torch.GLOBAL_GENERATOR} if torch else _GLOBALS


def access(value: Any) -> Access | None:
    """For a generator of any of the three libraries."""
    if type(value) is random.Random:
        return Access(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _numpy_access(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _numpy_access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    torch = _bridge.hooks()
    return torch.access(value) if torch else None


@contextmanager
def preserved() -> Iterator[None]:
    """Leaves the caller's global generators as they were."""
    states = [(generator, generator.get()) for generator in global_generators().values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set(state)
