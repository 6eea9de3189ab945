"""Digests of a sampler's indices and of a stream's items, the same in any process and for any version of NumPy."""

import dataclasses
import json
import os
import sys
import zlib
from array import array
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from loaderpool._native.indices import Indices
from loaderpool._native.ledger import ABRIDGED, extend_by_long_key

from .errors import ignoring, raise_if_from_handler
from .frameworks import framework
from .walk import attributes

# How much of an item counts.
_PARTS, _DEPTH, _ELEMENTS = 16, 4, 256


def _plain(key: Any) -> Any:
    if hasattr(key, "tolist"):
        return key.tolist()
    if isinstance(key, os.PathLike | bytes | slice | range):
        return str(key)
    if dataclasses.is_dataclass(key):
        return [getattr(key, field.name) for field in dataclasses.fields(key)]
    return None  # what else an object holds may differ from run to run


_ENCODER = json.JSONEncoder(skipkeys=True, default=_plain)


def extend(digest: tuple[int, int], indices: Sequence[Any] | Indices) -> tuple[int, int]:
    """The first number covers integers, and the count of other keys. The second covers a batch's first and last."""
    try:
        return _crc(indices.data if isinstance(indices, Indices) else indices, digest[0]), digest[1]
    except (TypeError, OverflowError) as error:
        raise_if_from_handler(error)
    of_keys = digest[1]
    with ignoring(ValueError, RecursionError, LookupError):
        of_keys = zlib.crc32(_ENCODER.encode([indices[0], indices[-1]]).encode(), of_keys) | of_keys & ABRIDGED
    return _crc([len(indices)], digest[0]), of_keys


def extend_by_key(digest: tuple[int, int], key: Any) -> tuple[int, int]:
    """For a batch of one key, which often holds many indices: the dataset then gathers them itself."""
    return extend_by_long_key(digest, key) or extend(digest, [key])


def _crc(numbers: Any, start: int) -> int:
    words = array("q", numbers)
    if sys.byteorder == "big":
        words.byteswap()
    return zlib.crc32(words, start)


def matches(digest: tuple[int, int], saved: tuple[int, int]) -> bool:
    """A state of version 1 has no second number, and one from release 0.2.0 has another for long keys."""
    return digest[0] == saved[0] and (saved[1] in (digest[1], 0) or saved[1] < ABRIDGED <= digest[1])


def of_item(item: Any, depth: int = 0) -> int:
    """Covers a bounded part of it, and nothing that differs from run to run, such as an address or a set's order."""
    with ignoring(Exception):
        if item is None or isinstance(item, int | float):
            return zlib.crc32(str(item).encode())
        if isinstance(item, str | os.PathLike):
            return zlib.crc32(_spread(str(item)).encode(errors="replace"), len(str(item)))
        if isinstance(item, bytes | bytearray):
            return zlib.crc32(_spread(item), len(item))
        if framework().is_tensor(item):
            return zlib.crc32(repr(_spread(item.detach().reshape(-1)).tolist()).encode())
        if hasattr(type(item), "__array__") or hasattr(type(item), "__array_interface__"):
            values = _spread(np.asarray(item).reshape(-1))
            return of_item(values.tolist(), depth) if values.dtype.hasobject else zlib.crc32(values.tobytes())
        if depth == _DEPTH:
            return 0
        if isinstance(item, list | tuple):
            return _crc([len(item), *(of_item(part, depth + 1) for part in _spread(item, _PARTS))], 0)
        if dataclasses.is_dataclass(item):
            return of_item(_plain(item), depth)
        parts = item.items() if isinstance(item, Mapping) else attributes(item).items()
        return sum(of_item(part, depth + 1) for _, part in islice(parts, 4 * _PARTS)) % 2**32
    return 0


def _spread(values: Any, most: int = _ELEMENTS) -> Any:
    return values[:: max(len(values) - 1, 0) // most + 1]
