"""Numbers that may differ from sample to sample: a number, an array, a tensor, or lists of numbers."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from loaderpool._compat import framework
from loaderpool._native.leaves import is_leaf
from loaderpool._native.rows import Irregular, all_equal, array_over, can_cast, take

from .arithmetic import COMPARISONS, INT64, kernel_for
from .trace import Picked, Step, Trace
from .values import Method, StandIn, Value, constants, models, shown, value_of

ARRAYS = np.ndarray, np.memmap
SIZES = {"shape", "ndim", "dtype", "size", "dim", "numel", "device"}
_NUMBERS = {bool: np.dtype(bool), int: INT64, float: np.dtype(float)}
# Methods that keep the numbers and their order.
_CASTS = {"astype", "to", "type", "float", "double", "long", "int", "short", "byte", "bool"}
_COPIES = {"clone", "copy", "detach", "contiguous", "cpu", "numpy", "item", "tolist"}
_RESHAPES = {"reshape", "view", "flatten", "ravel", "squeeze", "unsqueeze"}
_OPERATORS = {"div": "truediv", **{name: name for name in ("add", "sub", "mul", *COMPARISONS)}}
_PERMUTES = {"permute", "transpose", "swapaxes", "movedim", "t"}


def is_tensor(model: Any) -> bool:
    return framework().is_tensor(model)


def _layout(model: Any) -> tuple[Any, tuple[int, ...]]:
    kind = type(model)
    if kind in _NUMBERS:
        return _NUMBERS[kind], ()
    if kind in ARRAYS or issubclass(kind, np.generic):
        return model.dtype, model.shape
    if kind is list and model and len({(type(each), _layout(each)) for each in model}) == 1:
        dtype, shape = _layout(model[0])
        return dtype, (len(model), *shape)
    if is_tensor(model) and is_leaf(model) and (array := array_over(model)) is not None:
        return array.dtype if str(model.dtype) == f"torch.{array.dtype.name}" else None, array.shape
    return None, ()


def is_regular(model: Any) -> bool:
    return _layout(model)[0] is not None


def layout(trace: Trace, model: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Its dtype and shape."""
    dtype, shape = _layout(model)
    if dtype is None or dtype.kind not in "biufc" or not dtype.isnative or 0 in shape:
        trace.decline(f"uses {Value(trace, model).describe()} that doesn't hold plain numbers")
    return dtype, shape


def is_basic(key: Any) -> bool:
    """Whether indexing by it gives a view."""
    if type(key) is slice:
        return all(each is None or is_basic(each) for each in (key.start, key.stop, key.step))
    return key is None or key is ... or type(key) is int or isinstance(key, np.integer)


def rows_of(trace: Trace, given: Any) -> "Rows":
    """For what the traced code has in hand."""
    if type(given) is StandIn:
        rows: Rows = value_of(given).as_rows()
        return rows
    dtype, _ = layout(trace, given)
    return Rows.repeating(trace, np.array(given, dtype), given)


class Rows(Value):
    """`slot` has them for a batch, perhaps still in a narrower dtype. `model` is what the libraries made of one."""

    owns_memory = False  # it is a new array, of which there is no view

    def __init__(self, trace: Trace, slot: int, dtype: np.dtype[Any], shape: tuple[int, ...], model: Any) -> None:
        super().__init__(trace, model)
        self.slot, self.dtype, self.shape = slot, dtype, shape

    @classmethod
    def made_by(cls, trace: Trace, step: Step, dtype: np.dtype[Any], model: Any) -> "Rows":
        """`step` gives numbers of that dtype, which are then cast to the model's."""
        final, shape = layout(trace, model)
        return cls(trace, trace.add(step), dtype, shape, model).cast(final)

    @classmethod
    def repeating(cls, trace: Trace, array: Any, model: Any) -> "Rows":
        single = array[None]
        return cls.made_by(trace, lambda slots: (single, np.zeros(len(slots[0][0]), INT64)), array.dtype, model)

    def describe(self) -> str:
        return f"the sample's {type(self.model).__name__}"

    def as_rows(self) -> "Rows":
        return self

    # What the steps do with it.

    def reader(self) -> Callable[[list[Picked]], Any]:
        """Gives a contiguous array with a row for each sample."""
        slot, dtype = self.slot, self.dtype

        def read(slots: list[Picked]) -> Any:
            array, rows = slots[slot]
            is_ready = rows is None and array.dtype == dtype and array.flags.c_contiguous
            return array if is_ready else take(array, rows, dtype)

        return read

    def cast(self, dtype: np.dtype[Any]) -> "Rows":
        """A cast that can't fail is left to whoever copies the rows."""
        slot = old = self.slot
        if self.dtype == np.float16 and dtype in (np.float32, np.float64):
            read = self.reader()
            slot = self.trace.add(lambda slots: (_widened(read(slots), dtype), None))
        elif dtype != self.dtype:
            if not (can_cast(dtype) and can_cast(self.dtype)):
                self.trace.decline(f"casts {self.dtype} to {dtype}, which the libraries round in different ways")
            if self.dtype == np.float64 and dtype == np.float32 and self.trace.watch(_raises_on_underflow):
                self.trace.decline("casts floats while NumPy reports underflow")
            if self.dtype == INT64 or not np.can_cast(self.dtype, dtype):
                slot = self.trace.add(lambda slots: (take(*slots[old], dtype), None))
        return Rows(self.trace, slot, dtype, self.shape, self.model)

    def as_index(self) -> Callable[[list[Picked]], Any]:
        """Gives an int64 for each sample."""
        is_mask = is_tensor(self.model) and self.dtype == np.uint8
        if self.shape or self.dtype.kind not in "iu" or is_mask:
            self.refuse("indexes by")
        return self.cast(INT64).reader()

    def viewed(self, view: Callable[[Any], Any], model: Any) -> "Rows":
        """`view` changes the later axes of an array."""
        slot = self.slot
        return self._shares(
            Rows.made_by(self.trace, lambda slots: (view(slots[slot][0]), slots[slot][1]), self.dtype, model)
        )

    def becomes(self, model: Any) -> "Rows":
        """For an operation that keeps the numbers and their order."""
        dtype, shape = layout(self.trace, model)
        if math.prod(shape) != math.prod(self.shape):
            self.refuse("changes the size of")
        slot = old = self.cast(dtype).slot

        def reshape(slots: list[Picked]) -> Picked:
            array, rows = slots[old]
            if not array[:1].flags.c_contiguous:  # NumPy would copy the whole table
                array, rows = take(array, rows, array.dtype), None
            return array.reshape(len(array), *shape), rows

        if shape != self.shape:
            slot = self.trace.add(reshape)
        return self._shares(Rows(self.trace, slot, dtype, shape, model))

    def _shares(self, result: "Rows") -> "Rows":
        ours, theirs = (array_over(each.model) for each in (self, result))
        if ours is not None and theirs is not None and np.may_share_memory(ours, theirs):
            self.owns_memory = False
        else:
            result.owns_memory = theirs is not None and ours is not None
        return result

    # What the traced code does with it.

    def attribute(self, name: str) -> Any:
        if name in _OPERATORS and is_tensor(self.model):
            self.trace.rely_on(self.model, name)
            return Method(self.trace, lambda other: self.operate(_OPERATORS[name], other))
        if name not in SIZES | _CASTS | _COPIES | _RESHAPES | _PERMUTES | {"T"}:
            return super().attribute(name)
        self.trace.rely_on(self.model, name)
        if name in SIZES:
            return size_of(self, name)
        if name == "T":
            return self.permuted(operator.attrgetter("T"))
        return Method(self.trace, partial(self._call, name))

    def _call(self, name: str, /, *arguments: Any, **named: Any) -> "Rows":
        arguments, named = constants((arguments, named))
        change = operator.methodcaller(name, *arguments, **named)
        if name in _PERMUTES:
            return self.permuted(change)
        if name == "item" and (arguments or named):
            self.refuse("takes an item by its place from")
        if name in _RESHAPES:
            return self.reshaped(change(self.model), (*arguments, *named.values()))
        return self.becomes(change(self.model))

    def reshaped(self, model: Any, arguments: tuple[Any, ...]) -> "Rows":
        if layout(self.trace, model)[0] != self.dtype or any(type(each) in (str, bytes) for each in arguments):
            self.refuse("reads the memory in another way of")
        return self.becomes(model)

    def permuted(self, change: Callable[[Any], Any]) -> "Rows":
        """An array whose axes all differ in length shows where they go."""
        model, dummy = change(self.model), np.empty(range(2, 2 + min(len(self.shape), 6)), np.uint8)
        axes = [
            0,
            *(size - 1 for size in change(framework().from_numpy(dummy) if is_tensor(self.model) else dummy).shape),
        ]
        if len(axes) != len(self.shape) + 1:
            self.refuse("reorders the axes of")
        return self.viewed(lambda array: array.transpose(axes), model)

    def index(self, key: Any) -> "Rows":
        self.trace.rely_on(self.model, "__getitem__")
        key = constants(key)
        return self.selected(key if type(key) is tuple else (key,), self.model[key])

    def selected(self, key: tuple[Any, ...], model: Any) -> "Rows":
        place = slice(None), *key
        if all(map(is_basic, key)):
            return self.viewed(lambda array: array[place], model)
        listed, *others = [part for part in key if type(part) is not slice]
        if others or type(listed) is not list or not all(type(each) is int for each in listed):
            self.refuse("uses more than numbers and slices to index")
        read = self.reader()
        return Rows.made_by(self.trace, lambda slots: (read(slots)[place], None), self.dtype, model)

    def length(self) -> int:
        return len(self.model)

    def iterate(self) -> Iterator[Any]:
        return iter([shown(self.index(place)) for place in range(self.length())])

    def truth(self) -> bool:
        """The model's answer, which each batch then has to give for all its samples."""
        if type(self.model) is list:
            return True
        answer, slot = bool(self.model), self.slot

        def check(slots: list[Picked]) -> Picked:
            array, rows = slots[slot]
            found = array if rows is None else array[rows]
            if np.count_nonzero(found) != len(found) * answer:
                raise Irregular("a branch goes another way for some samples")
            return slots[slot]

        self.trace.add(check)
        return answer

    def require(self, expected: int, otherwise: str) -> None:
        read = self.as_index()
        self.trace.add(lambda slots: all_equal(read(slots), expected, otherwise) or slots[0])  # type: ignore[func-returns-value]

    def operate(self, name: str, other: Any, reflected: bool = False) -> "Rows":
        left, right = (self, rows_of(self.trace, other))[:: -1 if reflected else 1]
        # torch multiplies by the reciprocal there, and lists are joined or repeated.
        inverts = name == "truediv" and is_tensor(right.model) and not is_tensor(left.model)
        # A tensor and an array are never equal, whatever they hold.
        mixes = name in COMPARISONS and is_tensor(left.model) != is_tensor(right.model)
        mixes &= any(isinstance(each.model, np.ndarray | np.generic) for each in (left, right))
        if inverts or mixes or list in (type(left.model), type(right.model)):
            return super().operate(name, other)  # type: ignore[no-any-return]
        self.trace.rely_on(left.model, f"__{name}__")
        self.trace.rely_on(right.model, *[f"__r{name}__"] * hasattr(type(right.model), f"__r{name}__"))
        with np.errstate(all="raise"):
            model = -left.model if name == "neg" else getattr(operator, name)(left.model, right.model)
        dtype, shape = layout(self.trace, model)
        if (found := kernel_for(name, [left.dtype, right.dtype], dtype)) is None or not can_cast(dtype):
            return super().operate(name, other)  # type: ignore[no-any-return]
        kernel, common = found
        if dtype.kind in "iu":  # an operand that doesn't fit wraps around, or is refused
            left, right = left.cast(dtype), right.cast(dtype)
        elif dtype.kind == "b":
            widest = left.dtype if left.shape or type(right.model) is int else right.dtype
            left, right = left.cast(widest), right.cast(widest)
        first, second = (_aligned(each.cast(common), len(shape)) for each in (left, right))
        given = dtype if dtype.kind == "b" else common
        result = Rows.made_by(self.trace, lambda slots: (kernel(first(slots), second(slots)), None), given, model)
        result.owns_memory = True
        return result

    def operate_in_place(self, name: str, other: Any) -> "Rows":
        if type(self.model) in _NUMBERS or isinstance(self.model, np.generic):
            return self.operate(name, other)
        if not self.owns_memory:
            return super().operate_in_place(name, other)  # type: ignore[no-any-return]
        self.trace.rely_on(self.model, f"__i{name}__")
        result = self.operate(name, other)
        if (result.dtype, result.shape, type(result.model)) != (self.dtype, self.shape, type(self.model)):
            self.refuse("changes")
        self.slot, self.model = result.slot, getattr(operator, f"i{name}")(self.model, models(other))
        return self


def _raises_on_underflow() -> bool:
    return np.geterr()["under"] != "ignore"


def _widened(halves: Any, dtype: np.dtype[Any]) -> Any:
    if np.isnan(wide := halves.astype(dtype)).any():
        raise Irregular("a float16 is NaN, to which the libraries give different bits")
    return wide


def _aligned(rows: Rows, ndim: int) -> Callable[[list[Picked]], Any]:
    """For broadcasting, with the samples still along the first axis."""
    read, place = rows.reader(), (slice(None), *[None] * (ndim - len(rows.shape)))
    return read if len(rows.shape) == ndim else lambda slots: read(slots)[place]


def size_of(value: Value, name: str) -> Any:
    found = getattr(value.model, name)
    if callable(found):
        return Method(value.trace, lambda *arguments, **named: found(*constants(arguments), **constants(named)))
    return found


def joined(parts: list[Rows], model: Any, axis: int, stacks: bool) -> Rows:
    trace = parts[0].trace
    dtype, shape = layout(trace, model)
    if any(len(part.shape) + stacks != len(shape) for part in parts):
        trace.decline("joins arrays that differ in their number of axes")
    readers, join = [part.cast(dtype).reader() for part in parts], np.stack if stacks else np.concatenate
    axis = axis % len(shape) + 1
    result = Rows.made_by(trace, lambda slots: (join([read(slots) for read in readers], axis), None), dtype, model)
    result.owns_memory = True
    return result
