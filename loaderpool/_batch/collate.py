"""`default_collate`, and the rules that the native stacker falls back on."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from loaderpool._compat import Stacking, framework
from loaderpool._errors import clean_index, field_name, from_signal_handler, ignoring, show
from loaderpool._native.stack import MAX_DEPTH, Stacker
from loaderpool._objects import tree

from . import losses

Path = tuple[Any, ...]


def default_collate(batch: Sequence[Any]) -> Any:
    """`Loader`'s collation: stacks the samples in `batch` field by field, with torch's rules for containers.

    Arrays and numbers become NumPy arrays, tensors stay tensors, and strings stay as they are.
    """
    framework()  # which teaches the stacker its tensors
    stacker = Stacker(Rules(NUMPY), len(batch))
    for sample in batch:
        stacker.add(sample)
    return stacker.result()


def unchanged(sample: Any) -> Any:
    """`Loader`'s collate_fn with batch_size=None."""
    return sample


def collate_numpy(values: Sequence[Any], depth: int = 0) -> Any:
    first = values[0]
    if depth > MAX_DEPTH:
        raise RecursionError(f"containers are nested more than {MAX_DEPTH} deep")
    if isinstance(first, str | bytes):
        return values
    if framework().is_tensor(first):
        return framework().stack(values)
    if any(isinstance(value, np.ma.MaskedArray) for value in values):
        return np.ma.stack(values)
    if isinstance(first, np.ndarray | np.generic | int | float):
        arrays = [np.asarray(value) for value in values]
        stacked = np.stack(arrays)
        if stacked.dtype.kind in "OSU" and any(array.dtype.kind not in "OSU" for array in arrays):
            raise TypeError("numbers are mixed with other things")
        if stacked.dtype.kind == "f" and all(array.dtype.kind in "biu" for array in arrays):
            raise OverflowError("no integer type holds all the values")
        return np.ascontiguousarray(stacked)
    if isinstance(first, Mapping):
        return tree.rebuild(first, {key: collate_numpy([v[key] for v in values], depth + 1) for key in first})
    if tree.is_sequence(first):
        if not all(tree.is_sequence(value) and len(value) == len(first) for value in values):
            raise ValueError("each element in list of batch should be of equal size")
        fields = [collate_numpy(column, depth + 1) for column in zip(*values)]
        return fields if isinstance(first, tuple) and not hasattr(first, "_fields") else tree.rebuild(first, fields)
    raise TypeError(
        f"default_collate: batch must contain arrays, tensors, numbers, strings, dicts or lists; found {type(first)}"
    )


NUMPY = Stacking(collate_numpy)


def _outline(value: Any) -> str:
    if hasattr(value, "shape") or isinstance(value, int | float):
        return f"shape {tuple(getattr(value, 'shape', ()))}"
    if tree.is_sequence(value):
        return f"length {len(value)}"
    return "a mapping" if isinstance(value, Mapping) else f"type {type(value).__name__}"


def _first_difference(values: Sequence[Any], path: Path) -> tuple[Path, str, int, str] | None:
    """A field in which a sample differs from the first: the first's outline, and that sample's row and outline."""
    first = values[0]
    expected = _outline(first)
    for row, value in enumerate(values):
        if _outline(value) != expected:
            return path, expected, row, _outline(value)
    for key, _ in tree.children(first) if len(path) < MAX_DEPTH else ():
        for row, value in enumerate(values):
            if isinstance(value, Mapping) and key not in value:
                return (*path, key), "a value", row, "none"
        if found := _first_difference([value[key] for value in values], (*path, key)):
            return found
    for row, value in enumerate(values if isinstance(first, Mapping) else ()):
        for key in (key for key in value if key not in first):
            return (*path, key), "no value", row, "one"
    return None


class Rules:
    """What the stacker asks of Python."""

    rebuild = staticmethod(tree.rebuild)

    def __init__(self, stacking: Stacking) -> None:
        self._collate, self.to_tensors, self.spill_strided, _ = stacking
        self.customised: tuple[Any, ...] = ()  # types that only `general` may collate, just as they come
        self.indices: Sequence[Any] | None = None  # of the rows, for error messages

    def snapshot(self, value: Any) -> Any:
        return tree.snapshot(value, subclasses=True, spare=self.customised)

    def as_plain(self, tensor: Any) -> Any:
        return framework().as_plain(tensor)

    def too_deep(self, path: Path) -> NoReturn:
        raise RecursionError(
            f"{self._name(0).capitalize()} contains itself, or is nested more than {MAX_DEPTH} deep, at "
            f"{field_name(path)}"
        )

    def general(self, values: Sequence[Any], path: Path) -> Any:
        try:
            return losses.widened(values, self._collate(values), self.customised)
        except (RuntimeError, ValueError, TypeError, KeyError, OverflowError) as error:
            if type(error).__module__ != "builtins" or len(error.args) != 1 or from_signal_handler(error):
                raise
            detail = ""
            with ignoring(Exception):  # even asking for a shape can raise
                if not isinstance(error, RecursionError) and (difference := _first_difference(values, path)):
                    path, expected, row, found = difference
                    detail = f" It has {expected} in {self._name(0)}, but {found} in {self._name(row)}."
            error.args = (f"Can't collate {field_name(path)}.{detail} ({error}) Fix the samples, or set collate_fn.",)
            raise

    def _name(self, row: int) -> str:
        if self.indices is None:
            return f"sample {row} of the batch"
        return f"sample {show(clean_index(self.indices[row]))}"
