"""loaderpool's own datasets as tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loaderpool._batch import Arrays
from loaderpool._compat import TableOf
from loaderpool._datasets import Mix, Pack
from loaderpool._native.rows import Irregular, within
from loaderpool._native.tables import Columns, Routed, Written

from .trace import Declined

Inner = Callable[[Any, Any], TableOf]

_GETITEMS = {kind: kind.__getitem__ for kind in (Arrays, Mix, Pack)}


def table_of(dataset: Any, inner: Inner) -> TableOf | None:
    """`inner` answers for a dataset that one of them holds, and one of its indices."""
    kind = type(dataset)
    if kind not in (Arrays, Mix, Pack) or kind.__getitem__ is not _GETITEMS[kind] or hasattr(dataset, "__getitems__"):
        return None
    if kind is Arrays:
        form = tuple((name, None) for name in dataset._names) if dataset._names else ...
        return TableOf(Columns(lambda: dataset._columns), form, "Arrays")
    return _packed(dataset) if kind is Pack else _mixed(dataset, inner, is_outermost=True)


def _packed(pack: Pack) -> TableOf:
    if not pack._read().runs_no_code:
        raise Declined(f"Pack reads each document through {type(pack._dataset).__name__}.__getitem__")
    packer = pack._packer
    models = [np.empty((1, packer.length), dtype) for dtype in packer.dtypes.values()]

    def write(rows: list[int], slots: list[int], leaves: list[Any]) -> None:
        if not (documents := pack._read()).runs_no_code:
            raise Irregular("the table of a Pack has been given a transform")
        packer.write(documents, rows, slots, leaves)

    return TableOf(Written(models.copy, write), tuple((key, None) for key in packer.dtypes), "a Pack")


def _mixed(mix: Mix, inner: Inner, is_outermost: bool) -> TableOf:
    """The indices of a Mix within another are its draws of all epochs."""
    datasets = mix.datasets
    found = [
        _mixed(nested, inner, False) if nested else inner(each, 0) if len(each) else None
        for each, nested in zip(datasets, mix._inner)
    ]
    first, *others = (each for each in found if each is not None)
    if any(each.form != first.form for each in others):
        raise Declined("The datasets of a Mix differ in their fields, or in the order of those")

    def route(draws: Any) -> Any:
        if mix.datasets is not datasets:
            return None
        draws[:] = within(draws, len(mix), True) if is_outermost else draws
        return mix._schedule.route(draws, mix._first_draw() if is_outermost else 0)

    return TableOf(Routed(route, [each and each.table for each in found]), first.form, "a Mix")
