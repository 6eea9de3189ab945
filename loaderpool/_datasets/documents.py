"""The documents that `Pack` packs: their fields, their lengths, and what may be wrong with one."""

import logging
from collections.abc import Mapping
from time import monotonic
from typing import Any

import numpy as np

from loaderpool._compat import Known
from loaderpool._errors import log, raise_if_from_handler, show
from loaderpool._native.pieces import Pieces, measure

BARE = "input_ids"
_LOG_EVERY = 10.0  # seconds
_BLOCK = 128  # documents between two looks at the clock


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Models take int64, -100 has to fit, and sources that store tokens differently have to mix."""
    return np.dtype(np.int64 if dtype.kind in "iu" else dtype.newbyteorder("="))


def _name(number: int, key: Any, is_bare: bool) -> str:
    return f"Document {number}" if is_bare else f"Field {show(key)} of document {number}"


def fields_of(number: int, document: Any) -> tuple[dict[Any, Any], int]:
    """With their one length."""
    is_bare = not isinstance(document, Mapping)
    fields = {BARE: document} if is_bare else dict(document)
    for key, values in fields.items():
        if values is None:
            raise ValueError(f"{_name(number, key, is_bare)} is null. Filter it out, or make it an empty list.")
        if isinstance(values, str):
            raise TypeError(f"{_name(number, key, is_bare)} is text. Give Pack tokens, and no other columns.")
        if not (hasattr(values, "__len__") and hasattr(values, "__getitem__")) or getattr(values, "ndim", 1) != 1:
            remedy = "For one long run of tokens, pass [tokens]." if is_bare else "Leave out other columns."
            raise TypeError(
                f"{_name(number, key, is_bare)} should be a 1-D sequence of numbers, but is {show(values)}. {remedy}"
            )
    if len(set((lengths := {key: len(values) for key, values in fields.items()}).values())) != 1:
        raise ValueError(f"The fields of document {number} should have one length, but have {show(lengths)}.")
    return fields, next(iter(lengths.values()))


def _numbers(name: str, values: Any, start: int, stop: int) -> Any:
    try:
        part = values[start:stop]
        array = np.frombuffer(part, np.uint8) if isinstance(part, bytes) else np.asarray(part)
    except (TypeError, ValueError) as error:
        raise_if_from_handler(error)
        raise TypeError(f"{name} should be a 1-D sequence of numbers, but is {show(values)}.") from error
    has_nulls = np.ma.is_masked(part) or (Known.ARROW.includes(part) and part.null_count)
    if has_nulls or array.dtype.kind not in "biuf" or array.ndim != 1:
        raise TypeError(f"{name} should be a 1-D sequence of numbers, without nulls, but has {show(part)}.")
    return array


def exactly(array: Any, dtype: np.dtype[Any]) -> Any:
    """None if that dtype can't hold the values."""
    with np.errstate(all="ignore"):
        cast = np.require(array, dtype, ["C", "A"])
    return cast if np.can_cast(array.dtype, dtype) or np.array_equal(cast, array, equal_nan=True) else None


class Documents:
    """Those of any dataset. The first that isn't empty decides the fields and their dtypes."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.dtypes: dict[Any, np.dtype[Any]] = {BARE: np.dtype(np.int64)}
        self._keys: tuple[Any, ...] | None = None
        self._first = self._count = len(dataset)
        for number in range(len(dataset)):
            fields, length = fields_of(number, document := dataset[number])
            if length:
                self._first, self._keys = number, tuple(fields) if isinstance(document, Mapping) else None
                arrays = {key: _numbers(self._name(number, key), each, 0, 1 << 16) for key, each in fields.items()}
                self.dtypes = {key: widened(array.dtype) for key, array in arrays.items()}
                break

    def _name(self, number: int, key: Any) -> str:
        return _name(number, key, self._keys is None)

    @property
    def runs_no_code(self) -> bool:
        """Whether reading them runs none of the user's."""
        return type(self.dataset) in (list, tuple, np.ndarray, np.memmap)

    def have_changed(self) -> bool:
        """Whether this is no longer the way to read the dataset."""
        return len(self.dataset) != self._count

    def lengths(self, given: Any) -> Any:
        """A new array of int64. `given` is one that the user vouches for, or None."""
        if given is not None:
            if self._first < len(given):
                self._check_length(
                    self._first, self._length(self._first, self.dataset[self._first]), given[self._first]
                )
            return given
        if type(self.dataset) in (np.ndarray, np.memmap) and self.dataset.ndim == 2:
            return np.full(len(self.dataset), self.dataset.shape[1], np.int64)
        lengths, due = np.zeros(count := len(self.dataset), np.int64), monotonic() + _LOG_EVERY
        log(logging.INFO, "Pack is reading %d documents for their lengths.", count)
        for start in range(self._first, count, _BLOCK):
            measure(self.dataset, lengths[start : start + _BLOCK], start, self._keys, self._length)
            if monotonic() > due:
                due, done = monotonic() + _LOG_EVERY, min(start + _BLOCK, count)
                log(logging.WARNING, "Pack has read %d of %d documents. Pass lengths= to spare that.", done, count)
        return lengths

    def _length(self, number: int, document: Any) -> int:
        return self._fields(number, document)[1]

    def _fields(self, number: int, document: Any) -> tuple[dict[Any, Any], int]:
        fields, length = fields_of(number, document)
        if length and fields.keys() != self.dtypes.keys():
            raise ValueError(
                f"Document {number} has the fields {show([*fields])}, but document {self._first} has "
                f"{show([*self.dtypes])}."
            )
        return fields, length

    @staticmethod
    def _check_length(number: int, length: int, expected: int) -> None:
        if length != expected:
            raise ValueError(
                f"Document {number} has {length} tokens, where Pack expected {expected}. Either `lengths` is wrong, or "
                "the document has changed since it was measured. A document must be as long every time."
            )

    def copy(self, pieces: Pieces, targets: list[Any]) -> None:
        pieces.copy_documents(self.dataset, self._keys, targets, self._tidy)

    def _tidy(self, number: int, document: Any, expected: int, start: int, count: int) -> list[Any]:
        fields, length = self._fields(number, document)
        self._check_length(number, length, expected)
        parts = []
        for key, dtype in self.dtypes.items():
            array = _numbers(name := self._name(number, key), fields[key] if count else (), start, start + count)
            if (part := exactly(array, dtype)) is None:
                raise ValueError(
                    f"{name} has values that don't fit {dtype}, which document {self._first} set for it. Give each "
                    "field one type."
                )
            parts.append(part)
        return parts
