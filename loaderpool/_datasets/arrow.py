"""Documents in Arrow's columns of lists, as a Hugging Face table has them. Their offsets give their lengths."""

import sys
from functools import partial
from typing import Any

import numpy as np

from loaderpool._compat import Known, Originals
from loaderpool._native.chunks import Chunks
from loaderpool._native.pieces import Pieces

from .documents import BARE, Documents, fields_of, widened

_FLAWED = -1  # in place of a length
_BLOCK = 1 << 16  # rows, so that no step needs another array of them all


def _hub_class(name: str) -> Any:
    return getattr(sys.modules.get("datasets.arrow_dataset"), name, None)


def is_hub_table(dataset: Any) -> bool:
    return type(dataset) is _hub_class("Dataset")


def settings_of(table: Any) -> Any:
    columns = table._format_columns
    return table._format_type, columns and list(columns), dict(table._format_kwargs), table._output_all_columns


def _is_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """Of the numbers in a column of this Arrow type, at any depth of lists."""
    types, kind = sys.modules["pyarrow"].types, getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return dtype_of(kind.value_type)
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype()) if is_number else None


def _holds_tokens(kind: Any) -> bool:
    is_flat = _is_list(kind) and not _is_list(getattr(kind.value_type, "storage_type", kind.value_type))
    return is_flat and (dtype := dtype_of(kind)) is not None and dtype.name != "uint64"


def _offsets(chunk: Any) -> Any:
    if hasattr(chunk, "offsets"):
        return chunk.offsets.to_numpy()
    return np.arange(chunk.offset, chunk.offset + len(chunk) + 1) * chunk.type.list_size


def _open(column: Any, number: int) -> tuple[Any, Any]:
    values = (chunk := column.chunk(number)).values
    if values.null_count:  # in rows that aren't among the documents
        values = values.fill_null(dtype_of(values.type).type(0).item())  # type: ignore[union-attr]
    return values.to_numpy(zero_copy_only=False), _offsets(chunk)


def _open_words(column: Any, number: int) -> tuple[Any, Any]:
    return column.chunk(number).to_numpy(), None


def _sizes(column: Any) -> list[int]:
    return list(map(len, column.iterchunks()))


def _measure(column: Any, lengths: Any, compares: bool) -> None:
    start = 0
    for whole in column.iterchunks():
        nulls = np.flatnonzero(whole.values.is_null().to_numpy(False)) if whole.values.null_count else None
        for first in range(0, len(whole), _BLOCK):
            chunk = whole.slice(first, _BLOCK)
            offsets, part, start = _offsets(chunk), lengths[start : start + len(chunk)], start + len(chunk)
            if compares:
                part[part != np.diff(offsets)] = _FLAWED
            else:
                np.subtract(offsets[1:], offsets[:-1], out=part)
            if chunk.null_count:
                part[chunk.is_null().to_numpy(False)] = _FLAWED
            if nulls is not None:
                part[np.diff(np.searchsorted(nulls, offsets)) > 0] = _FLAWED


def _describe(table: Any) -> Any:
    return id(table._data), id(table._indices), settings_of(table)


class _Rows:
    """pyarrow's own table or array as a dataset."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        return self._data.slice(index, 1).to_pylist()[0]


class _ArrowDocuments(Documents):
    """`table` is the Hugging Face one that has the columns, or None."""

    def __init__(self, dataset: Any, columns: dict[str, Any], table: Any) -> None:
        self.dataset, self._columns, self._table = dataset, columns, table
        self._indices: Any = None if table is None else table._indices
        self._as_found: Any = None if table is None else _describe(table)
        stored: dict[str, Any] = {key: dtype_of(column.type) for key, column in columns.items()}
        self.dtypes = {key: widened(dtype) for key, dtype in stored.items()}
        self._chunks = [Chunks(partial(_open, each), _sizes(each), stored[key], ()) for key, each in columns.items()]
        self._mapping = None
        if self._indices is not None:
            words = self._indices.column(0)
            self._mapping = Chunks(partial(_open_words, words), _sizes(words), dtype_of(words.type), ())

    runs_no_code = True

    def have_changed(self) -> bool:
        return self._table is not None and _describe(self._table) != self._as_found

    def lengths(self, given: Any) -> Any:
        lengths = np.empty(len(next(iter(self._columns.values()))), np.int64)
        for number, column in enumerate(self._columns.values()):
            _measure(column, lengths, compares=number > 0)
        if self._indices is not None:
            stored, lengths, start = lengths, np.empty(len(self._indices), np.int64), 0
            for chunk in self._indices.column(0).iterchunks():
                for first in range(0, len(chunk), _BLOCK):
                    rows = chunk.slice(first, _BLOCK).to_numpy()
                    lengths[start : start + len(rows)], start = stored[rows], start + len(rows)
        if len(lengths) and lengths[number := int(lengths.argmin())] == _FLAWED:
            row = number if self._indices is None else self._indices.column(0)[number].as_py()
            fields_of(number, {key: column[row].as_py() for key, column in self._columns.items()})
            raise ValueError(f"Document {number} has a null among its tokens. Filter it out, or fill that in.")
        if given is not None and len(wrong := np.flatnonzero(given != lengths)):
            self._check_length(wrong[0], lengths[wrong[0]], given[wrong[0]])
        return lengths

    def copy(self, pieces: Pieces, targets: list[Any]) -> None:
        for chunks, target in zip(self._chunks, targets):
            pieces.copy_column(chunks, self._mapping, target)


def _hub_columns(table: Any) -> dict[str, Any]:
    """Empty unless its rows are these columns' own."""
    kind, chosen, keywords, gives_all = settings_of(table)
    if kind not in (None, "numpy", "torch") or keywords or not Originals.of(table, "__getitem__").are_intact():
        return {}
    names = [name for name in table.column_names if gives_all or chosen is None or name in chosen]
    return {name: table._data.column(name) for name in names}


def documents_of(dataset: Any) -> Documents:
    table, columns = None, dict[str, Any]()
    if is_hub_table(dataset):
        table, columns = dataset, _hub_columns(dataset)
    elif type(dataset) is _hub_class("Column") and is_hub_table(dataset.source):
        table, found = dataset.source, _hub_columns(dataset.source).get(dataset.column_name)
        columns = {} if found is None else {BARE: found}
    elif Known.ARROW.includes(dataset):
        given = dict(zip(dataset.column_names, dataset.columns)) if hasattr(dataset, "columns") else {BARE: dataset}
        columns = {
            key: sys.modules["pyarrow"].chunked_array(getattr(each, "chunks", [each]), each.type)
            for key, each in given.items()
        }
        dataset = _Rows(dataset)
    if columns and all(_holds_tokens(column.type) for column in columns.values()):
        return _ArrowDocuments(dataset, columns, table)
    return Documents(dataset)
