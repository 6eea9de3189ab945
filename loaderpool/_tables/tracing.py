"""Tracing a dataset's `__getitem__` for one index, to get a table that does the same for a batch."""

import os
import sys
import traceback
from collections import OrderedDict
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from loaderpool._compat import Stacking, TableOf, framework
from loaderpool._datasets import is_hub_table
from loaderpool._errors import raise_if_from_handler
from loaderpool._native.tables import Evaluated

from .arithmetic import INT64
from .arrays import Whole
from .code import Globals
from .containers import Entries, Items
from .frames import Frame, Labels
from .functions import HARMLESS, Known
from .hub import HubTable
from .objects import Function, Object, bound_method, is_library
from .rows import ARRAYS, Rows, is_tensor, rows_of
from .trace import Declined, Trace
from .values import StandIn, Value, shown, value_of

_CONSTANTS = {type(None), bool, int, float, str, bytes, type(...)}
_CONSTANTS_OF_TORCH = "dtype", "device", "Size"
_ADVICE = "If the dataset is a table of numbers, do that beforehand or to whole batches"


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in _CONSTANTS or issubclass(kind, np.dtype):
        return True
    if kind.__module__ == "numpy":
        return issubclass(kind, np.number | np.bool_)
    if kind is slice:
        return all(map(_is_constant, (value.start, value.stop, value.step)))
    if kind.__module__ == "torch":
        return kind.__name__ in _CONSTANTS_OF_TORCH
    return kind in (type, type(len)) and value in HARMLESS


def _value_for(trace: Trace, value: Any) -> Value:
    kind, pandas = type(value), sys.modules.get("pandas")
    if kind in ARRAYS or (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        return Whole(trace, value)
    if kind in (list, tuple, range):
        return Items(trace, value)
    if kind in (dict, OrderedDict):
        return Entries(trace, value)
    if kind is FunctionType:
        return Function(trace, value)
    if kind is MethodType:
        return bound_method(trace, value)
    if pandas is not None and kind in (pandas.DataFrame, pandas.Series):
        return Frame(trace, value)
    if pandas is not None and kind is pandas.Index:
        return Labels(trace, value)
    return HubTable(trace, value) if is_hub_table(value) else Known.of(trace, value) or Object(trace, value)


def _wrap(trace: Trace, value: Any) -> Any:
    return value if _is_constant(value) else StandIn(_value_for(trace, value))


def _form_of(trace: Trace, sample: Any, leaves: list[Rows]) -> Any:
    if type(sample) is dict:
        return tuple((key, _form_of(trace, field, leaves)) for key, field in sample.items())
    if type(sample) in (tuple, list) or (type(sample) is StandIn and type(value_of(sample).model) is list):
        return [_form_of(trace, field, leaves) for field in sample]
    leaves.append(rows := rows_of(trace, sample))
    is_other = type(sample) is StandIn and type(rows.model) is not type(value_of(sample).model)
    if is_other or (type(rows.model) in ARRAYS and rows.model.dtype.hasobject):
        value_of(sample).refuse("returns")
    return None


def _model_leaf(rows: Rows, stacking: Stacking) -> Any:
    """Something with the dtype, and of the library, that the batch has."""
    model = rows.model
    if stacking.keeps_layout and len(rows.shape) > 2 and not stacking.general([model, model]).is_contiguous():
        rows.trace.decline("returns arrays whose channels come last in memory")
    return framework().from_numpy(np.empty(1, rows.dtype)) if is_tensor(model) else np.empty(1, rows.dtype)


def _is_debugged() -> bool:
    """Someone may have a breakpoint in `__getitem__`."""
    monitoring, tracer = getattr(sys, "monitoring", None), sys.gettrace()
    if monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID):
        return True
    return tracer is not None and not type(tracer).__module__.startswith("coverage")


def _place(dataset: Any, error: BaseException) -> str:
    """The last line of the user's that was traced."""
    frames = [each for each in traceback.walk_tb(error.__traceback__) if type(each[0].f_globals) is Globals]
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    if not lines and type(method := getattr(type(dataset), "__getitem__", None)) is FunctionType:
        lines = [(method.__code__.co_filename, method.__code__.co_firstlineno)]
    own = [f"{os.path.basename(file)}, line {line}" for file, line in lines if not is_library(file)]
    return f"{type(dataset).__name__}.__getitem__{f' ({own[-1]})' if own else ''}"


def traced(dataset: Any, index: Any, stacking: Stacking, is_batched: bool, size: int) -> TableOf:
    """With `is_batched`, the ordinary way would call its `__getitems__`, if it has one. `size` is a batch's."""
    trace, leaves = Trace(_wrap), list[Rows]()
    if _is_debugged():
        raise Declined("A debugger is attached, so __getitem__ runs for each sample")
    try:
        if trace.watch(framework().defaults, by_value=True) is None:
            trace.decline("runs under a mode of torch's, such as a default device")
        if type(whole := _value_for(trace, dataset)) is HubTable:
            whole.is_batched = is_batched
        sample = shown(whole.index(StandIn(Rows(trace, 0, INT64, (), index))))
        form = _form_of(trace, sample, leaves)
        results = [(rows.slot, _model_leaf(rows, stacking)) for rows in leaves]
        if trace.refusal is not None:
            raise trace.refusal
    except Exception as error:
        raise_if_from_handler(error)
        reason, trace.refusal = str(trace.refusal or "does what only works for one sample at a time"), None
        raise Declined(f"{_place(dataset, error)} {reason}. {_ADVICE}") from None
    if size == 1 and not trace.is_slow_singly:
        raise Declined("A batch of one sample is made no faster by gathering. Raise batch_size")

    def read(indices: Any) -> list[tuple[Any, Any, Any]]:
        slots = trace.run(indices)
        return [(*slots[slot], model) for slot, model in results]

    is_flat = type(form) is list and not any(each is not None for each in form)
    name = "a Hugging Face table" if is_hub_table(dataset) else f"the arrays of {type(dataset).__name__}"
    return TableOf(Evaluated(read), ... if is_flat else form, name)
