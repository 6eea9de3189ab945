"""A digest of a sampler's indices, which is the same in any process and for any version of NumPy."""

import dataclasses
import json
import os
import sys
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

from loaderpool._common import ignoring, raise_if_from_handler
from loaderpool._native.indices import Indices
from loaderpool._native.ledger import ABRIDGED, extend_by_long_key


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
