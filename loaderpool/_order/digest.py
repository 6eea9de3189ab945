"""A digest of a sampler's indices, which is the same in any process and for any version of NumPy."""

import contextlib
import dataclasses
import json
import os
import sys
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

from loaderpool._native.indices import Indices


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
    of_keys = digest[1]
    try:
        words = array("q", indices.data if isinstance(indices, Indices) else indices)
    except (TypeError, OverflowError):
        words = array("q", [len(indices)])
        with contextlib.suppress(ValueError, RecursionError, LookupError):
            of_keys = zlib.crc32(_ENCODER.encode([indices[0], indices[-1]]).encode(), of_keys)
    if sys.byteorder == "big":
        words.byteswap()
    return zlib.crc32(words, digest[0]), of_keys


def matches(digest: tuple[int, int], saved: tuple[int, int]) -> bool:
    """A state of version 1 has no second number."""
    return saved in (digest, (digest[0], 0))
