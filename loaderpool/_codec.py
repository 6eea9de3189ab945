"""Any picklable value as a message, with its arrays and tensors beside the pickle as plain bytes."""

import copyreg
import io
import pickle
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from typing import Any

from loaderpool import _bridge, _tree
from loaderpool._messages import field_name
from loaderpool._native.memory import Region
from loaderpool._native.spans import Reader, Writer
from loaderpool._native.stack import MAX_DEPTH

# With protocol 5, libraries hand out buffers that arrive read-only if they were.
_PROTOCOL = 4
# ForkingPickler's registrations, without the copy of them that it makes for each message.
_REDUCERS: Any = ChainMap(vars(ForkingPickler)["_extra_reducers"], copyreg.dispatch_table)


class _Pickler(pickle.Pickler):
    dispatch_table = _REDUCERS

    def reducer_override(self, value: Any) -> Any:
        torch = _bridge.hooks()
        return torch.reduce(value) if torch else NotImplemented


class _Unpickler(pickle.Unpickler):
    """A subclass, because Python 3.13.0 doesn't let `persistent_load` be set on the base class."""


def _encode(value: Any) -> Writer:
    _bridge.hooks()
    writer, file = Writer(), io.BytesIO()
    pickler = _Pickler(file, _PROTOCOL)
    pickler.persistent_id = writer.name  # type: ignore[method-assign]
    pickler.dump(value)
    writer.structure = file.getvalue()
    return writer


def encode(value: Any, name: str = "batch") -> Writer:
    """Raises PicklingError, with the field to blame, if `value` can't be sent."""
    try:
        return _encode(value)
    except RecursionError:
        raise RecursionError(f"The {name} is nested too deeply for pickle. Flatten it.") from None
    except (MemoryError, OSError):
        raise
    except Exception as error:
        where, culprit = _culprit(value, name)
        raise pickle.PicklingError(
            f"Can't pickle {where}, of type {type(culprit).__name__}, to send it to another process: {error}"
        ) from error


def _culprit(value: Any, where: str) -> tuple[str, Any]:
    visited = {id(value)}
    for _ in range(MAX_DEPTH):
        parts = [(field_name([key], where), part) for key, part in _tree.children(value)]
        parts += [(f"{where}.{key}", part) for key, part in getattr(value, "__dict__", {}).items()]
        found = next((pair for pair in parts if id(pair[1]) not in visited and not _can_send(pair[1])), None)
        if found is None or callable(value):
            break
        where, value = found
        visited.add(id(value))
    return where, value


def _can_send(value: Any) -> bool:
    try:
        _encode(value)
    except Exception:
        return False
    return True


def decode(message: bytes | Region, size: int, lend: bool = False) -> Any:
    """With `lend`, the large arrays of the result are views of `message`."""
    reader = Reader(message, size, lend)
    if not reader.has_leaves:
        return pickle.loads(reader.structure)
    if reader.has_tensors:
        _bridge.load()
    unpickler = _Unpickler(io.BytesIO(reader.structure))
    unpickler.persistent_load = reader.leaf  # type: ignore[method-assign]
    return unpickler.load()
