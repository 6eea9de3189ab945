"""The global generators of `random` and NumPy, read and written as bytes.

Their own getters and setters go word by word, and take longer than a small batch. Where a generator keeps its state is
found by looking for known numbers in the memory of one like it. If they aren't there, those slower ways are used.
"""

import ctypes
import functools
import random
import struct
from typing import Any

import numpy as np

_WORDS = tuple(range(1000, 1624))
_WORD = np.dtype(np.uint32).str
_MARKER = 1234.5
_SPARE = struct.Struct("@id")  # whether NumPy has the second of a pair of normal draws, and that draw
_NUMPY_STATE = struct.Struct("@2496si")  # its words, and the position among them

_python: Any = getattr(random.random, "__self__", None)
_numpy: Any = np.random
_NUMPY_GLOBAL = getattr(np.random.rand, "__self__", None)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def memory_of(value: Any, kind: Any) -> memoryview:
    """The fields that it has as an instance of an extension's class. They last only as long as it does."""
    return _memory(id(value) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


def _like(model: Any, known: bytes, other: Any) -> memoryview | None:
    """The part of `other` that holds `known` in `model`."""
    offset = bytes(_memory(id(model), type(model).__basicsize__)).find(known)
    return _memory(id(other) + offset, len(known)) if offset >= 0 and type(other) is type(model) else None


def _find_python() -> memoryview | None:
    model = random.Random()
    model.setstate((3, (*_WORDS, 7), None))
    return _like(model, struct.pack("@i624I", 7, *_WORDS), _python)


def _find_spare() -> memoryview | None:
    model = np.random.RandomState()
    model.set_state(("MT19937", np.array(_WORDS, np.uint32), 7, 1, _MARKER))
    state = _memory(model._bit_generator.ctypes.state_address, _NUMPY_STATE.size)
    is_as_known = state == _NUMPY_STATE.pack(struct.pack("@624I", *_WORDS), 7)
    return _like(model, _SPARE.pack(1, _MARKER), _NUMPY_GLOBAL) if is_as_known else None


_python_state, _spare = _find_python(), _find_spare()


def get_python() -> Any:
    return random.getstate() if _python_state is None else (_python_state.tobytes(), _python.gauss_next)


def set_python(state: Any) -> None:
    if _python_state is None:
        random.setstate(state)
    else:
        _python_state[:], _python.gauss_next = state


_described: tuple[Any, Any] = None, None


def describe_python() -> Any:
    """`random.getstate()`, which is the same object for as long as nothing is drawn."""
    global _described
    if (described := _described)[0] != (state := get_python()):
        described = _described = state, random.getstate()
    return described[1]


@functools.lru_cache(1)
def _state_of(bits: Any) -> memoryview | None:
    """The cache keeps `bits`, and so its memory, alive."""
    is_known = _spare is not None and type(bits) is np.random.MT19937
    return _memory(bits.ctypes.state_address, _NUMPY_STATE.size) if is_known else None


def get_numpy() -> tuple[Any, bytes, bytes] | None:
    """None unless the global generator is a Mersenne Twister that we can read."""
    state = _state_of(bits := _numpy.get_bit_generator())
    return None if state is None or _spare is None else (bits, state.tobytes(), _spare.tobytes())


def set_numpy(saved: tuple[Any, bytes, bytes]) -> None:
    if _numpy.get_bit_generator() is not saved[0]:
        _numpy.set_bit_generator(saved[0])
    state = _state_of(saved[0])
    assert state is not None and _spare is not None
    state[:], _spare[:] = saved[1:]


def describe_numpy(saved: tuple[Any, bytes, bytes]) -> dict[str, Any]:
    """As `np.random.get_state(legacy=False)` does, with the array as its dtype and bytes."""
    (words, position), (has_spare, spare) = _NUMPY_STATE.unpack(saved[1]), _SPARE.unpack(saved[2])
    state = {"key": (_WORD, words), "pos": position}
    return {"bit_generator": "MT19937", "state": state, "has_gauss": has_spare, "gauss": spare}
