"""A dataset's own arrays and tensors, from which a sample takes a row or a window."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loaderpool._native.rows import array_over, layout_of, within

from .rows import SIZES, Rows, is_basic, layout, rows_of, size_of
from .trace import Picked, Trace
from .values import StandIn, Value, constants, models, shown, value_of, values_in

_MOST_LISTED = 1024
_MOST_REPEATED = 1 << 18  # numbers in an array that each sample uses whole


def varies(given: Any) -> bool:
    return any(type(value) is Rows for value in values_in(given))


def _span_of(whole: Value, window: slice, size: int) -> tuple[Rows, int]:
    """Where each sample's slice starts, and the length that all must have."""
    if window.step is not None or window.start is None or window.stop is None:
        whole.refuse("takes a slice that isn't from one place to another of")
    start = rows_of(whole.trace, window.start)
    span = rows_of(whole.trace, window.stop).operate("sub", StandIn(start))
    if not 0 < (length := int(span.model)) <= size:
        whole.refuse("takes a slice that leaves")
    span.require(length, "the samples' slices differ in length")
    return start, length


def places_in(whole: Value, window: slice, size: int) -> Callable[[list[Picked]], Any]:
    """Gives every place in the samples' slices, one slice after another."""
    start, length = _span_of(whole, window, size)
    read, offsets = start.as_index(), np.arange(length, dtype=np.int64)
    if not 0 <= start.model <= size - length:
        whole.refuse("takes a slice that leaves")
    return lambda slots: (within(read(slots), size - length + 1, False)[:, None] + offsets).ravel()


class Whole(Value):
    """The steps read its memory for each batch, so they see what the program writes there."""

    def __init__(self, trace: Trace, model: Any) -> None:
        super().__init__(trace, model)
        trace.watch(layout_of, model, by_value=True)

    def describe(self) -> str:
        return f"a whole {type(self.model).__name__}"

    def _array(self) -> Any:
        layout(self.trace, self.model)
        if (array := array_over(self.model)) is None:
            self.refuse("can't read the memory of")
        return array

    def as_rows(self) -> Rows:
        if math.prod(self.model.shape) > _MOST_REPEATED:
            self.refuse("computes with")
        return Rows.repeating(self.trace, self._array(), self.model)

    def attribute(self, name: str) -> Any:
        if name not in SIZES:
            return self.as_rows().attribute(name)
        self._array()  # only then is its shape watched
        self.trace.rely_on(self.model, name)
        return size_of(self, name)

    def constant(self) -> Any:
        """Such as the numbers of some columns."""
        array = self._array()
        if array.dtype != np.int64 or array.ndim != 1 or len(array) > _MOST_LISTED:
            return super().constant()
        return self.trace.watch(np.ndarray.tolist, array, by_value=True)[:]

    def length(self) -> int:
        return len(self._array())

    def iterate(self) -> Iterator[Any]:
        return iter([shown(self.index(place)) for place in range(self.length())])

    def operate(self, name: str, other: Any, reflected: bool = False) -> Any:
        return self.as_rows().operate(name, other, reflected)

    def index(self, key: Any) -> Any:
        self.trace.rely_on(self.model, "__getitem__")
        array, parts = self._array(), list(key) if type(key) is tuple else [key]
        axes = [axis for axis, part in enumerate(parts) if varies(part)]
        if not axes:
            is_view = all(map(is_basic, constants(parts))) and (view := self.model[constants(key)]).ndim
            return Whole(self.trace, view) if is_view else self.as_rows().index(key)
        axis = axes[0]
        if len(axes) > 1 or not all(type(part) is slice for part in parts[:axis]):
            self.refuse("indexes more than one axis, or a later one, of")
        if type(chosen := parts[axis]) is slice:
            (table, start), parts[axis] = self._windows(array, axis, chosen), slice(None)
        elif type(chosen) is StandIn:
            table, start = np.moveaxis(array, axis, 0), value_of(parts.pop(axis)).as_rows()
        else:
            self.refuse("takes a list of rows from")
        read, size, wraps, rest = start.as_index(), len(table), type(chosen) is not slice, constants(tuple(parts))
        if not all(map(is_basic, rest)) and (axis or (wraps and len(rest) > 1)):
            self.refuse("uses more than numbers and slices to index")
        model = self.model[models(key)]
        slot = self.trace.add(lambda slots: (table, within(read(slots), size, wraps)))
        rows = Rows(self.trace, slot, table.dtype, table.shape[1:], self.model)
        return rows.selected(rest, model) if rest else Rows(self.trace, slot, *layout(self.trace, model), model)

    def _windows(self, array: Any, axis: int, window: slice) -> tuple[Any, Rows]:
        """An array of all the windows, and which of them a sample takes."""
        start, length = _span_of(self, window, array.shape[axis])
        return np.moveaxis(sliding_window_view(array, length, axis), (axis, -1), (0, axis + 1)), start
