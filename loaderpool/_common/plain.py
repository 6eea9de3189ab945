"""The states of samplers, streams and generators as JSON text.

Text survives any checkpoint format. There is no fallback to pickle: loading a state must never run code.
"""

import base64
import json
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from .frameworks import framework, load_framework

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def dumps(value: Any) -> str:
    return json.dumps(_lower(value), separators=(",", ":"))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_lift)


def _lower(value: Any) -> Any:
    """Every JSON object in the result is a tag: {kind: contents}."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.names:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, list(value.shape), _lower(value.tobytes())]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [_lower(part) for part in value]
    if isinstance(value, Mapping):
        return {"dict": [[_lower(key), _lower(part)] for key, part in value.items()]}
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_lower(part) for part in value]}
    if isinstance(value, deque):
        return {"deque": [_lower(list(value)), value.maxlen]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(zlib.compress(value, 1)).decode()}
    if framework().is_dense(value):
        return {"tensor": _lower(value.numpy(force=True))}
    raise TypeError(f"it holds a {type(value).__name__}, which is not plain data")


def _lift(tag: dict[str, Any]) -> Any:
    ((kind, contents),) = tag.items()
    if kind == "dict":
        return dict(contents)
    if kind == "bytes":
        return zlib.decompress(base64.b64decode(contents))
    if kind == "deque":
        return deque(*contents)
    if kind == "tensor":
        return load_framework().from_numpy(contents)
    if kind in ("array", "scalar"):
        dtype, shape, data = contents
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    return _COLLECTIONS[kind](contents)
