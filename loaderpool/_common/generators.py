"""`rng()`, and reading, setting and preserving the generators of `random`, NumPy and the framework."""

import ctypes
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .frameworks import Access, framework

_np_random: Any = np.random  # its stubs lack get_bit_generator
_TWISTER_BYTES = 4 * 625  # NumPy's mt19937_state: 624 words and a position


class _Scope(threading.local):
    source: Callable[[], np.random.Generator] | None = None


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


_NUMPY = _numpy_access(lambda: np.random.get_state(legacy=False), np.random.set_state)


def global_generators() -> dict[str, Access]:
    return {"random": Access(random.getstate, random.setstate), "numpy": _NUMPY, **framework().global_generators()}


def access(value: Any) -> Access | None:
    """For a generator of any of the three libraries."""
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


def _numpy_bits() -> Any:
    """The global state without its spare normal draw. NumPy's own getter takes 35 us, word by word."""
    bits: Any = _np_random.get_bit_generator()
    if type(bits) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    return _NUMPY.get()


def fingerprint() -> tuple[Any, ...]:
    """Differs after a draw from a global generator."""
    return random.getstate(), _numpy_bits(), [each.get() for each in framework().global_generators().values()]


class preserved:
    """A context that leaves the caller's global generators as they were."""

    def __enter__(self) -> None:
        self._random, self._numpy, self._others = fingerprint()
        self._spare: Any = None
        if type(self._numpy) is bytes:
            # Normal draws come in pairs. One that moves no bits was the spare.
            spare = np.random.standard_normal()
            self._spare = spare if _numpy_bits() == self._numpy else None
            self._restore_numpy()

    def __exit__(self, *_: object) -> None:
        random.setstate(self._random)
        self._restore_numpy()
        for generator, state in zip(framework().global_generators().values(), self._others):
            generator.set(state)

    def _restore_numpy(self) -> None:
        bits: Any = _np_random.get_bit_generator()
        if type(self._numpy) is not bytes:
            _NUMPY.set(self._numpy)
        elif self._spare is not None or type(bits) is not np.random.MT19937:
            *key, position = memoryview(self._numpy).cast("I")
            np.random.set_state(("MT19937", key, position, self._spare is not None, self._spare or 0.0))  # type: ignore[arg-type]
        else:
            _np_random.set_bit_generator(bits)  # which drops a spare
            ctypes.memmove(bits.ctypes.state_address, self._numpy, _TWISTER_BYTES)
