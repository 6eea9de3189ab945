"""Pickling a small value that is only data, and so means the same in any process."""

import io
import pickle
from typing import Any

import numpy as np

from loaderpool._compat import package_of
from loaderpool._errors import ignoring

_MOST_BYTES = 1 << 20
_MODULES = frozenset({"argparse", "builtins", "collections", "copyreg", "numpy", "pathlib", "types"})


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MOST_BYTES:
            raise pickle.PicklingError("it is too large")
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Is asked about all but the built-in containers, numbers and text."""
        module = getattr(value, "__module__", None) if callable(value) else type(value).__module__
        is_copied = not isinstance(value, np.ndarray) or (value.flags.owndata and value.nbytes <= _MOST_BYTES)
        if package_of(module) in _MODULES and is_copied and not (type(value) is object or _moves(value)):
            return NotImplemented
        raise pickle.PicklingError("it isn't plain")


def _moves(value: Any) -> bool:
    return hasattr(type(value), "__next__") or type(value).__module__.startswith("numpy.random")


def dump_plain(value: Any) -> bytes | None:
    """Numbers, text, paths, small arrays, and containers and namespaces of those, up to 1 MiB. Else None."""
    with ignoring(Exception):
        _Pickler(file := _Limited(), 4).dump(value)
        return file.getvalue()
    return None
