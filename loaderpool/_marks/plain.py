"""The states of samplers, streams and generators as JSON text.

Text survives any checkpoint format. There is no fallback to pickle: loading a state must never run code.

A state may hold numbers, text, bytes, lists, tuples, sets, dicts, arrays, tensors, `Counter`, `OrderedDict`, `deque`
and a `defaultdict` of a builtin type. With anything else the loader warns, and a resume reads up to the position.
"""

import base64
import json
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from loaderpool._compat import framework, load_framework

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_FACTORIES = {kind.__name__: kind for kind in (bool, bytes, dict, float, frozenset, int, list, set, str, tuple)}


def dumps(value: Any) -> str:
    return json.dumps(_lower(value), separators=(",", ":"))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_lift)


def _lower(value: Any) -> Any:
    """Every JSON object in the result is a tag: {kind: contents}. A subclass would come back as something else."""
    is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    if is_numpy and not value.dtype.hasobject and not value.dtype.names:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, list(value.shape), _lower(value.tobytes())]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_lower(part) for part in value]
    if type(value) in _MAPPINGS.values():
        return {type(value).__name__: [[_lower(key), _lower(part)] for key, part in value.items()]}
    if type(value) is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        return {"defaultdict": [getattr(value.default_factory, "__name__", None), _lower(dict(value))]}
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_lower(part) for part in value]}
    if type(value) is deque:
        return {"deque": [_lower(list(value)), value.maxlen]}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(zlib.compress(value, 1)).decode()}
    if framework().is_dense(value):
        return {"tensor": _lower(value.numpy(force=True))}
    raise TypeError(f"it holds a {type(value).__name__}, which is not plain data")


def _lift(tag: dict[str, Any]) -> Any:
    ((kind, contents),) = tag.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(contents))
    if kind == "defaultdict":
        return defaultdict(_FACTORIES.get(contents[0]), contents[1])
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
