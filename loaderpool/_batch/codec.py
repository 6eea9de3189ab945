"""Any picklable value as a message, with its arrays and tensors beside the pickle as plain bytes.

Dense layouts such as channels-last are kept, and so are the strides of a tensor whose memory is smaller than its
elements, as after `expand()` or `unfold()`. Other views are compacted, with their axes in the same order in memory.
"""

import copyreg
import io
import pickle
from collections import ChainMap
from typing import Any

from loaderpool._compat import cpython, framework, load_framework
from loaderpool._errors import from_signal_handler
from loaderpool._native.memory import Region
from loaderpool._native.outline import fill_in, is_outline, outline
from loaderpool._native.spans import Reader, Writer

from . import by_value
from .blame import blame

_REDUCERS: Any = ChainMap(cpython.FORKING_REDUCERS, copyreg.dispatch_table)


def _reduce_also_by_value(value: Any) -> Any:
    return framework().reduce(value) if (reduced := by_value.reduce(value)) is NotImplemented else reduced


class _Pickler(pickle.Pickler):
    dispatch_table = _REDUCERS

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)  # with protocol 5, libraries hand out buffers that arrive read-only if they were
        self.reducer_override = _reduce_also_by_value if by_value.received else framework().reduce  # type: ignore[method-assign]
        self.writer = Writer()
        self.persistent_id = self.writer.name  # type: ignore[method-assign]


class _Unpickler(pickle.Unpickler):
    """A subclass, because Python 3.13.0 doesn't let `persistent_load` be set on the base class."""


def encode(value: Any, name: str = "batch") -> Writer:
    """Raises PicklingError, with the field to blame, if `value` can't be sent."""
    if (writer := outline(value)) is not None:
        return writer
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except RecursionError:
        raise RecursionError(f"The {name} is nested too deeply for pickle. Flatten it.") from None
    except Exception as error:
        if isinstance(error, MemoryError | OSError) or from_signal_handler(error):
            raise
        where, culprit = blame({name: value}, value, _Pickler)
        raise pickle.PicklingError(
            f"Can't pickle {where}, of type {type(culprit).__name__}, to send it to another process: {error}"
        ) from error
    pickler.writer.structure = file.getvalue()
    return pickler.writer


def decode(message: bytes | Region, size: int, lend: bool = False) -> Any:
    """With `lend`, the large arrays of the result are views of `message`."""
    reader = Reader(message, size, lend)
    if reader.has_tensors:
        load_framework()
    if is_outline(reader):
        return fill_in(reader)
    if not reader.has_leaves:
        return pickle.loads(reader.structure)
    unpickler = _Unpickler(io.BytesIO(reader.structure))
    unpickler.persistent_load = reader.leaf  # type: ignore[method-assign]
    return unpickler.load()
