"""Hugging Face tables, read from their Arrow buffers."""

from functools import partial
from typing import Any

import numpy as np

from loaderpool._compat import Originals, is_defined_as, resolve
from loaderpool._datasets import dtype_of, settings_of
from loaderpool._native.chunks import Chunks
from loaderpool._native.rows import Irregular, within

from .rows import Rows, layout, rows_of
from .trace import Picked, Trace
from .values import StandIn, Value

_FORMATTING = "datasets.formatting.formatting"
_COMMON = Originals.listed({
    "datasets.arrow_dataset": f"query_table={_FORMATTING}:query_table format_table={_FORMATTING}:format_table "
    "get_formatter=datasets.formatting:get_formatter",
    "datasets.features.features:Features": "decode_batch decode_example",
    _FORMATTING: "_query_table _query_table_with_indices_mapping",
    f"{_FORMATTING}:NumpyArrowExtractor": "extract_batch extract_row _arrow_array_to_numpy",
    f"{_FORMATTING}:PythonArrowExtractor": "extract_batch extract_row",
    f"{_FORMATTING}:PythonFeaturesDecoder": "decode_batch decode_row",
})  # fmt: skip
_FORMATTERS = {
    None: (_FORMATTING, "PythonFormatter"),
    "numpy": ("datasets.formatting.np_formatter", "NumpyFormatter"),
    "torch": ("datasets.formatting.torch_formatter", "TorchFormatter"),
}
_METHODS = "__call__ format_batch format_row recursive_tensorize _recursive_tensorize _tensorize _consolidate"
_FORMATTER_METHODS = {name: Originals.listed({":".join(place): _METHODS}) for name, place in _FORMATTERS.items()}


def _open(column: Any, shape: tuple[int, ...], number: int) -> tuple[Any, Any]:
    array, offsets = column.chunk(number), None
    array = getattr(array, "storage", array)
    for size in shape:
        if array.null_count:
            raise Irregular("a column has nulls")
        if not hasattr(array, "offsets"):
            array = array.flatten()
        elif len(shape) == 1:
            offsets, array = array.offsets.to_numpy(), array.values
        elif (np.diff(array.offsets.to_numpy()) == size).all():
            array = array.flatten()
        else:
            raise Irregular("the rows of a column differ in length")
    if array.null_count:
        raise Irregular("a column has nulls")
    return array.to_numpy(zero_copy_only=False), offsets


def _chunks(column: Any, dtype: Any, shape: tuple[int, ...]) -> Chunks:
    return Chunks(partial(_open, column, shape), list(map(len, column.iterchunks())), dtype, shape)


class _Text(Value):
    def as_rows(self) -> Any:
        self.trace.decline("reads a column that doesn't hold plain numbers")


class HubTable(Value):
    is_batched = False  # it is read through `__getitems__`, for which the NumPy format has other dtypes

    def describe(self) -> str:
        return "a Hugging Face table"

    def _read(self, name: str) -> Any:
        return self.trace.watch(getattr, self.model, name)

    def length(self) -> int:
        return len(self._read("_data") if (indices := self._read("_indices")) is None else indices)

    def _check(self, trace: Trace) -> None:
        kind, columns, _, gives_all = trace.watch(settings_of, self.model, by_value=True)
        if kind not in _FORMATTERS:
            self.refuse("has a transform or a format of its own for")
        own = Originals.of(self.model, "__getitem__", "__getitems__", "_getitem")
        registered = trace.watch(dict.get, resolve("datasets.formatting:_FORMAT_TYPES"), kind)
        are_intact = [trace.watch(Originals.are_intact, each) for each in (own, _COMMON, _FORMATTER_METHODS[kind])]
        if not (all(are_intact) and is_defined_as(registered, *_FORMATTERS[kind])):
            self.refuse("has replaced a function that reads")
        names = [name for name in self.model.column_names if gives_all or columns is None or name in columns]
        if any(self.model._info.features._column_requires_decoding[name] for name in names):
            self.refuse("decodes images or sounds from")

    def index(self, key: Any) -> Any:
        trace, size, self.trace.is_slow_singly = self.trace, self.length(), True
        if type(key) is not StandIn:
            self.refuse("takes anything but the sample's row from")
        self._check(trace)
        place = rows_of(trace, key)
        read, data = place.as_index(), self._read("_data")
        row = self.model.__getitems__([place.model])[0] if self.is_batched else self.model[place.model]
        mapping = (indices := self._read("_indices")) and _chunks(indices.column(0), np.dtype(np.uint64), ())

        def locate(slots: list[Picked]) -> Picked:
            rows = within(read(slots), size, True)
            return mapping.take(rows).view(np.int64) if mapping else rows, None

        slot = trace.add(locate)
        return {name: StandIn(self._column(data.column(name), slot, model)) for name, model in row.items()}

    def _column(self, column: Any, slot: int, model: Any) -> Value:
        if (dtype := dtype_of(column.type)) is None:
            if column.null_count:  # a test for None can't be traced
                self.refuse("has nulls in a column of text in")
            return _Text(self.trace, model)
        chunks = _chunks(column, dtype, layout(self.trace, model)[1])
        return Rows.made_by(self.trace, lambda slots: (chunks.take(slots[slot][0]), None), dtype, model)
