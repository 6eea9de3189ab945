"""Whether two processes hold the same value, without sending it."""

import array
import hashlib
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from loaderpool._compat import SharedMappings, framework
from loaderpool._native.watches import Memory
from loaderpool._objects import Explorer, entries, is_scalar
from loaderpool._random import as_generator

_MOST_PARTS = 100_000
_MOST_BYTES = 64 << 20


class Fingerprint(NamedTuple):
    digest: bytes
    is_exact: bool  # or else some part counts only by its type, as an open file does


def is_plain(value: Any) -> bool:
    """Whether it can't change, and `repr` tells all of it."""
    return is_scalar(value) or issubclass(type(value), np.number | np.bool_ | np.character | PurePath | range)


def fingerprint(value: Any) -> Fingerprint | None:
    """None if the value is too large."""
    explorer, mappings, digest = Explorer(), SharedMappings(), hashlib.blake2b()
    parts, seen, is_exact, room = [value], dict[int, int](), True, _MOST_BYTES
    for part in parts:
        data: Any = b""
        if is_plain(part):
            data = part if type(part) is bytes else (hex(part) if type(part) is int else repr(part)).encode()
        elif id(part) in seen:
            data = b"%d" % seen[id(part)]
        else:
            seen[id(part)] = len(seen)
            if (elements := _elements(part)) is not None:
                is_gone = elements.nbytes and not Memory(elements, bytes).end
                if is_gone or (elements.nbytes > _MOST_BYTES and mappings.at(elements.ctypes.data)):
                    is_exact = False
                elif elements.nbytes > room:
                    return None
                else:
                    data = f"{part.dtype}{part.shape}".encode() + elements.tobytes()
            elif type(part) in (bytearray, array.array):
                data = bytes(part)
            else:
                views = {} if as_generator(part) or issubclass(type(part), type) else explorer.views(part)
                if len(parts) + sum(map(len, views.values())) > _MOST_PARTS:
                    return None
                parts += [each for view in views.values() for entry in entries(view) for each in entry]
                # An extension's class may keep more than it shows.
                is_exact &= bool(views) and not framework().is_tensor(part) and not isinstance(part, np.ndarray)
                data = b"%d" % len(parts)
        digest.update(b"%s %d " % (type(part).__qualname__.encode(), len(data)) + data)
        room -= len(data)
    return Fingerprint(digest.digest(), is_exact)


def _elements(value: Any) -> Any:
    if type(value) in (np.ndarray, np.memmap):
        return None if value.dtype.hasobject else value
    return framework().elements_of(value)
