"""Digests of a sampler's indices and of a stream's items, the same in any process and for any version of NumPy."""

import dataclasses
import json
import os
import sys
import zlib
from array import array
from collections.abc import Sequence
from io import BytesIO
from itertools import islice
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any

import numpy as np

from loaderpool._compat import Known, framework
from loaderpool._errors import ignoring, raise_if_from_handler
from loaderpool._native.indices import Indices
from loaderpool._native.ledger import ABRIDGED, extend_by_long_key
from loaderpool._objects import attributes

# How much of an item counts.
_PARTS, _DEPTH, _ELEMENTS = 16, 4, 256
_WHERE_IT_LIES = frozenset({"__url__", "__local_path__"})  # WebDataset's keys for that. Shards may be moved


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
    """Covers a bounded part of it, and nothing that differs from run to run, such as an address or a set's order.

    It runs none of the item's own code, so what is decoded or read lazily stays so.
    """
    try:
        if (data := _bytes_of(item)) is not None:
            return zlib.crc32(_spread(data, 8 * _ELEMENTS), len(data))
        if depth == _DEPTH:
            return 0
        if isinstance(item, list | tuple | np.ndarray):
            parts = _spread(item.reshape(-1) if isinstance(item, np.ndarray) else item, _PARTS)
            return of_numbers([len(item), *(of_item(part, depth + 1) for part in parts)])
        if Known.PANDAS.includes(item):
            return of_item(item.head().to_numpy(), depth)
        return sum(of_item(part, depth + 1) for part in _unordered_parts(item)) % 2**32
    except Exception as error:
        raise_if_from_handler(error)
        return 0


def of_numbers(numbers: list[int]) -> int:
    return _crc(numbers, 0)


def _bytes_of(item: Any) -> bytes | bytearray | None:
    if type(item) is int:
        return b"%d" % item
    if isinstance(item, bytes | bytearray):
        return item
    if isinstance(item, np.ndarray | np.generic):
        flat = np.asarray(item).flat
        return None if item.dtype.hasobject else _spread(flat).tobytes()
    if item is None or isinstance(item, int | float | str | PurePath):
        return str(item).encode(errors="replace")
    if framework().is_tensor(item):
        each = round(_ELEMENTS ** (1 / max(item.ndim, 1)))
        return repr(item[tuple(slice(None, None, size // each + 1) for size in item.shape)].tolist()).encode()
    if isinstance(item, BytesIO):
        return item.getvalue()
    if Known.IMAGE.includes(item) and not getattr(item, "tile", None):  # which is left until it is decoded
        return item.resize((16, 16), 0).tobytes()  # type: ignore[no-any-return]
    return str(item[:_PARTS]).encode() if Known.ARROW.includes(item) else None


def _unordered_parts(item: Any) -> list[Any]:
    if isinstance(item, set | frozenset):
        return list(item) if len(item) <= _ELEMENTS else []
    if isinstance(item, dict):
        return [part for key, part in islice(dict.items(item), 4 * _PARTS) if key not in _WHERE_IT_LIES]
    slots = (each for base in type(item).__mro__ for each in vars(base).values() if type(each) is MemberDescriptorType)
    return [*islice(attributes(item).values(), 4 * _PARTS), *(getattr(item, slot.__name__, None) for slot in slots)]


def _spread(values: Any, most: int = _ELEMENTS) -> Any:
    return values[:: max(len(values) - 1, 0) // most + 1]
