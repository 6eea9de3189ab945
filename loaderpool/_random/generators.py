"""`rng()`, and reading, setting and preserving the generators of `random`, NumPy and the framework."""

import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from loaderpool._compat import Access, framework

from . import twisters


class _Scope(threading.local):
    source: Callable[[], np.random.Generator] | None = None
    fetcher: Any = None  # that is making a batch. A worker sets it on the class too, for all its threads


scope = _Scope()
# For threads that a dataset starts itself. Keyed samples have none, since it couldn't be repeatable.
any_thread: Callable[[], np.random.Generator] | None = None
loading: list[None] = []  # an entry for each load that is under way. A worker always has one


def rng() -> np.random.Generator:
    """A NumPy generator for augmentation. Call this in `__getitem__`, a stream or a `collate_fn`.

    If the loader has a seed, each sample has its own, so its numbers are the same for any number of workers or threads.
    A `collate_fn` then gets the batch's. A stream gets the worker's, and so does a sample of a loader without a seed.
    While nothing is being loaded, it is a new, unseeded one.
    """
    source = scope.source or any_thread or (None if loading else np.random.default_rng)
    if source is None:
        raise RuntimeError(
            "While a loader is at work, loaderpool.rng() works only in code that it calls: a dataset, a collate_fn or "
            "a worker_init_fn. Pass the generator on to threads of your own."
        )
    return source()


def generator_for(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key))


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


def _describe_numpy() -> Any:
    return _SLOW_NUMPY.get() if (saved := twisters.get_numpy()) is None else twisters.describe_numpy(saved)


_SLOW_NUMPY = _numpy_access(lambda: np.random.get_state(legacy=False), np.random.set_state)
_NUMPY = Access(_describe_numpy, _SLOW_NUMPY.set)
_PYTHON = Access(twisters.describe_python, random.setstate)


def global_generators() -> dict[str, Access]:
    return {"random": _PYTHON, "numpy": _NUMPY, **framework().global_generators()}


def access(value: Any) -> Access | None:
    """For a generator of any of the three libraries."""
    if value is None or type(value) in (bool, int, list):
        return None
    if type(value) is random.Random:
        return Access(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _numpy_access(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _numpy_access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return framework().access(value)


def is_global(value: Any) -> bool:
    owners = getattr(random.random, "__self__", None), getattr(np.random.rand, "__self__", None)
    return any(value is owner for owner in owners) or framework().is_global_generator(value)


def fingerprint() -> tuple[Any, ...]:
    """Differs after a draw from a global generator."""
    others = [each.get() for each in framework().global_generators().values()]
    return twisters.get_python(), twisters.get_numpy() or _SLOW_NUMPY.get(), others


class preserved:
    """A context that leaves the caller's global generators as they were."""

    def __enter__(self) -> None:
        self._python, self._numpy = twisters.get_python(), twisters.get_numpy() or _SLOW_NUMPY.get()
        self._restore_framework = framework().keep_generator()

    def __exit__(self, *_: object) -> None:
        twisters.set_python(self._python)
        (twisters.set_numpy if type(self._numpy) is tuple else _SLOW_NUMPY.set)(self._numpy)
        self._restore_framework()
