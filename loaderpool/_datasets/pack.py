"""`Pack`: documents in rows of one length."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from loaderpool._errors import show
from loaderpool._native.best_fit import best_fit
from loaderpool._native.pieces import Packer
from loaderpool._options import flag, whole_number

from .arrow import documents_of
from .checks import by_position
from .documents import Documents, exactly
from .mix import as_mix

POSITIONS = "position_ids"
_LONGEST_ROW = 2**24


def _checked_lengths(lengths: Any, count: int) -> Any:
    array = np.array(list(lengths) if hasattr(lengths, "__next__") else lengths)
    if array.shape != (count,):
        raise ValueError(f"lengths should have a number for each of the {count} documents, but has shape {array.shape}")
    if array.dtype.kind not in "iuf" or (whole := exactly(array, np.dtype(np.int64))) is None:
        raise ValueError(f"lengths should be whole numbers, but are {show(array)}")
    if count and whole[number := whole.argmin()] < 0:
        raise ValueError(f"lengths[{number}] should be non-negative, but is {whole[number]}")
    if whole.sum(dtype=np.float64) >= 2**62:
        raise ValueError("lengths should add up to less than 2**62")
    return whole


def _paddings(pad: Any, dtypes: dict[Any, np.dtype[Any]]) -> list[Any]:
    given = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(dtypes.keys() - {"labels", "attention_mask"}, pad)
    if unknown := [key for key in given if key not in dtypes]:
        raise ValueError(f"pad has the key {show(unknown[0])}, but the documents' fields are {show([*dtypes])}")
    paddings = []
    for key, dtype in dtypes.items():
        value = np.asarray(given.get(key, -100 if key == "labels" else 0))
        if value.ndim or value.dtype.kind not in "biuf":
            raise TypeError(f"pad should be a number, or a dict of numbers by field, but is {show(pad)}")
        if dtype.kind != "f" and exactly(value, dtype) is None:
            raise ValueError(f"Field {show(key)} is {dtype}, so it can't be padded with {value}. Pass pad as a dict")
        paddings.append(value.item())
    return paddings


def _fit_whole(lengths: Any, length: int) -> tuple[Any, Any]:
    """The documents by row, and where each row starts among them."""
    if len(too_long := np.flatnonzero(lengths > length)):
        others = f", like {len(too_long) - 1} more" * (len(too_long) > 1)
        raise ValueError(
            f"Document {too_long[0]} has {lengths[too_long[0]]} tokens, so it is too long for a row of {length}"
            f"{others}. Truncate or filter such documents, or pass split=True."
        )
    longest_first = np.argsort((length - lengths).astype(np.min_scalar_type(length)), kind="stable")
    rows = best_fit(lengths[longest_first], length)
    return longest_first[np.argsort(rows, kind="stable")], np.append(0, np.cumsum(np.bincount(rows)))


class Pack:
    """A dataset of rows of `length` tokens, made from documents of any length. Nothing is copied beforehand.

    A row is a dict of arrays: the documents' own fields, or `input_ids` for bare sequences, and `position_ids`, which
    start again at each piece and at the padding. Integers become int64. Tokenize first, since a document that spans
    rows is fetched for each.

    Args:
        dataset: A map-style dataset of documents. Each is a 1-D sequence, or a dict of equally long ones.
        length: Tokens in a row, up to 2**24.
        lengths: Each document's, to spare a pass over a dataset that isn't in Arrow. They are checked as rows are made.
        split: True cuts the documents' concatenation, and pads only the last row. False keeps them whole, by best fit
            with the longest first, so shuffle such rows.
        pad: A number, or a dict of numbers by field, in which the default is 0. Unless a dict says otherwise,
            `labels` has -100 and `attention_mask` 0.
    """

    __module__ = "loaderpool"

    def __init__(
        self,
        dataset: Any,
        length: int,
        *,
        lengths: Iterable[int] | None = None,
        split: bool = True,
        pad: float | Mapping[str, float] = 0,
    ) -> None:
        length, split = whole_number("length", length, 1, _LONGEST_ROW), flag("split", split)
        if as_mix(dataset):
            raise TypeError("dataset can't be a Mix, whose documents change with the epoch. Pack each source, then mix")
        self._dataset = by_position("dataset", dataset)
        self._count = count = len(dataset)
        given = None if lengths is None else _checked_lengths(lengths, count)
        documents = documents_of(self._dataset)
        self._documents: Documents | None = documents
        if POSITIONS in documents.dtypes:
            raise ValueError(f"The documents have {POSITIONS}, which Pack makes itself. Leave that field out")
        sizes = documents.lengths(given)
        paddings = _paddings(pad, documents.dtypes) if sizes.any() else []
        order, firsts = (None, None) if split or not sizes.any() else _fit_whole(sizes, length)
        dtypes = documents.dtypes | {POSITIONS: np.dtype(np.int64)}
        self._packer = Packer(length, np.cumsum(sizes, out=sizes), order, firsts, dtypes, paddings)

    def __len__(self) -> int:
        return self._packer.size

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return self._packer.row(self._read(), index)

    def _read(self) -> Documents:
        if (documents := self._documents) is None or documents.have_changed():
            if len(self._dataset) != self._count:
                raise ValueError(
                    f"Pack's dataset had {self._count} documents, and has {len(self._dataset)}. Pack it anew"
                )
            documents, dtypes = documents_of(self._dataset), self._packer.dtypes
            if [*documents.dtypes, POSITIONS] != [*dtypes]:
                raise ValueError(f"The fields of Pack's dataset have changed to {show([*documents.dtypes])}")
            documents.dtypes = {key: dtypes[key] for key in documents.dtypes}
            self._documents = documents
        return documents

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_documents": None}

    def __repr__(self) -> str:
        return f"<Pack of {len(self)} rows of {self._packer.length} tokens>"
