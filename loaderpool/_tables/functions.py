"""The functions of Python, NumPy and torch that traced code may call. Each is known by its module and name."""

import operator
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from .arrays import Whole
from .containers import Record
from .objects import Object
from .rows import ARRAYS, Rows, is_tensor, joined, layout, rows_of
from .trace import Trace
from .values import StandIn, Value, constants, models, value_of, values_in

# They do nothing to a stand-in but what the traced code could do itself.
HARMLESS = frozenset({
    all, any, bool, dict, enumerate, iter, len, list, map, max, min, next, range, reversed, slice, sorted, str,
    tuple, zip,
})  # fmt: skip
_WRITTEN_IN_C = BuiltinFunctionType, np.ufunc, type(np.stack)


def _data(trace: Trace, given: Any, dtype: np.dtype[Any]) -> Rows:
    """Also for lists that the traced code has built."""
    if type(given) not in (list, tuple) or not values_in(given):
        return rows_of(trace, list(given) if type(given) is tuple else given)
    parts = [_data(trace, each, dtype) for each in given]
    return joined(parts, np.empty((len(parts), *parts[0].shape), dtype), 0, stacks=True)


def _quietly(function: Any, model: Any, arguments: Any, named: Any) -> Any:
    """torch's warnings are left to the dataset's own first sample, so that they name its line."""
    if function.__name__ == "tensor" and is_tensor(model) and named.keys() <= {"dtype"}:
        return model.to(*arguments, **named, copy=True)
    if type(model) in ARRAYS and not model.flags.writeable and function.__module__ == "torch":
        model = model.copy(order="K")
    return function(model, *arguments, **named)


def _convert(trace: Trace, function: Any, data: Any, /, *arguments: Any, **named: Any) -> Any:
    if type(data) is StandIn and type(value_of(data)) is Record and type(models(data)) is not dict:
        data = type(models(data))(data)
    sources = [value.as_rows() for value in values_in(data) if type(data) is not StandIn]  # declines before it is run
    rows = value_of(data).as_rows() if type(data) is StandIn else None
    model = _quietly(function, models(data), *constants((arguments, named)))
    if rows is None and not sources:
        return trace.wrap(model)
    result = (rows or _data(trace, data, layout(trace, model)[0])).becomes(model)
    # A copy stood in for what is read-only.
    result.owns_memory &= function.__name__ in ("tensor", "array", "copy")
    return result


def _construct(trace: Trace, function: Any, data: Any, /) -> Any:
    """torch's oldest constructors take a single number for a size."""
    if type(data) is not list and not (type(data) is StandIn and value_of(data).as_rows().shape):
        trace.decline(f"gives a size to torch.{function.__name__}")
    return _convert(trace, function, data)


def _reshape(trace: Trace, function: Any, data: Any, /, *arguments: Any, **named: Any) -> Any:
    rows, (arguments, named) = rows_of(trace, data), constants((arguments, named))
    if "order" in named:
        rows.refuse("reads the memory in another way of")
    return rows.reshaped(function(models(data), *arguments, **named), arguments)


def _permute(trace: Trace, function: Any, data: Any, /, *arguments: Any, **named: Any) -> Any:
    arguments, named = constants((arguments, named))
    return rows_of(trace, data).permuted(lambda model: function(model, *arguments, **named))


def _join(trace: Trace, function: Any, data: Any, /, *arguments: Any, **named: Any) -> Any:
    parts, (arguments, named) = [rows_of(trace, each) for each in data], constants((arguments, named))
    (axis,) = [*arguments, *(named[name] for name in ("axis", "dim") if name in named)] or [0]
    model = function([part.model for part in parts], axis) if named.keys() <= {"axis", "dim"} else None
    return joined(parts, model, operator.index(axis), stacks=function.__name__ == "stack")


def _make(trace: Trace, function: Any, /, *arguments: Any, **named: Any) -> Any:
    """The result is the same for each sample."""
    like: list[Any] = []
    if function.__name__.endswith("_like"):
        like, arguments = [rows_of(trace, arguments[0]).model], arguments[1:]
    return Whole(trace, function(*like, *constants(arguments), **constants(named)))


def _sum(trace: Trace, function: Any, given: Any, start: Any = 0) -> Any:
    items = list(given)
    if float in map(type, models(items)):
        trace.decline("sums Python's floats, which Python may add more exactly than one by one")
    return sum(items, start)


def _model_of(given: Any) -> Any:
    for value in values_in(given):
        if not value.has_real_model:
            value.trace.decline("asks for the type of a method or an indexer")
    return models(given)


def _is_instance(trace: Trace, function: Any, given: Any, kinds: Any, /) -> bool:
    return isinstance(_model_of(given), models(kinds))


def _has_attribute(trace: Trace, function: Any, given: Any, name: str, /) -> bool:
    if type(given) is StandIn and type(value := value_of(given)) not in (Rows, Whole):
        return value.has(constants(name)) if type(value) is Object else value.refuse("asks for an attribute of")
    return hasattr(models(given), constants(name))


def _get_attribute(trace: Trace, function: Any, given: Any, name: str, /, *default: Any) -> Any:
    if type(given) is not StandIn or constants(name).startswith("__"):
        trace.decline("calls getattr")
    return default[0] if default and not _has_attribute(trace, function, given, name) else getattr(given, name)


_SCALARS = "bool bool_ int8 uint8 int16 uint16 int32 uint32 int64 float32 float64"
_HANDLERS: dict[tuple[str, str], Any] = {
    (module, name): handler
    for handler, module, names in [
        (_convert, "builtins", "int float"),
        (_convert, "numpy", f"array asarray ascontiguousarray copy {_SCALARS}"),
        (_convert, "torch", "tensor as_tensor from_numpy"),
        (_construct, "torch", "Tensor FloatTensor DoubleTensor LongTensor IntTensor ByteTensor"),
        (_reshape, "numpy", "expand_dims reshape squeeze ravel"),
        (_reshape, "torch", "unsqueeze reshape squeeze flatten"),
        (_permute, "numpy", "transpose moveaxis swapaxes"),
        (_permute, "torch", "transpose permute movedim"),
        (_join, "numpy", "stack concatenate"),
        (_join, "torch", "stack cat concat"),
        (_make, "numpy", "zeros arange zeros_like ones_like"),
        (_make, "torch", "zeros ones full arange zeros_like ones_like"),
        (_is_instance, "builtins", "isinstance"),
        (_has_attribute, "builtins", "hasattr"),
        (_get_attribute, "builtins", "getattr"),
        (_sum, "builtins", "sum"),
    ]
    for name in names.split()
}


class Known(Value):
    """One of those functions or classes."""

    @classmethod
    def of(cls, trace: Trace, model: Any) -> "Known | None":
        if type(model) not in _WRITTEN_IN_C and not isinstance(model, type):
            return None
        return cls(trace, model) if (getattr(model, "__module__", None), model.__name__) in _HANDLERS else None

    def describe(self) -> str:
        return str(self.model.__name__)

    def call(self, /, *arguments: Any, **named: Any) -> Any:
        return _HANDLERS[self.model.__module__, self.model.__name__](self.trace, self.model, *arguments, **named)

    def constant(self) -> Any:
        """As a dtype."""
        return self.model if isinstance(self.model, type) else super().constant()

    def truth(self) -> bool:
        return True
