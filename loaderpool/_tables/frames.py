"""pandas frames and series. Which columns a key means is found by giving that key to a Series of their positions."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from loaderpool._compat import blocks_of_frame
from loaderpool._native.rows import can_cast, take, within

from .arrays import Whole, places_in, varies
from .rows import Rows, layout, rows_of
from .trace import Picked, Trace
from .values import Method, StandIn, Value, constants, models

Pick = Callable[[Any, Any], Rows]  # from one position or a list of them, and the model of the result
_INDEXERS = {"iloc": False, "iat": False, "loc": True, "at": True}  # whether each goes by label


def _is_series(model: Any) -> bool:
    return type(model) is sys.modules["pandas"].Series


def _positions(labels: Any) -> Any:
    return sys.modules["pandas"].Series(np.arange(len(labels)), labels)


def _identities(frame: Any) -> list[int]:
    return [*map(id, frame.axes), *(id(values) for values, _ in blocks_of_frame(frame))]


class _Pandas(Value):
    """What a frame, one of its columns and one of its rows have in common."""

    def _member(self, name: str) -> Any:
        self.trace.rely_on(self.model, name)
        return getattr(self.model, name)

    def _values(self, model: Any) -> Any:
        raise NotImplementedError

    def _indexer(self, name: str, key: Any) -> Any:
        raise NotImplementedError

    def length(self) -> int:
        return len(self.model)

    def attribute(self, name: str) -> Any:
        if name in _INDEXERS:
            self.trace.rely_on(self._member(name), "__getitem__")
            return _Indexer(self.trace, partial(self._indexer, name))
        if name == "shape":
            return self.model.shape
        if name == "values":
            return self._values(self._member(name))
        if name == "to_numpy":
            return Method(self.trace, self._to_numpy)
        is_label = not hasattr(type(self.model), name) and name not in vars(self.model)
        return self.index(name) if is_label else super().attribute(name)

    def _to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self._values(self._member("to_numpy")(constants(dtype), bool(copy)))

    def _names(self, key: Any) -> Any:
        key = constants(key)
        if not all(type(each) in (str, int) for each in (key if type(key) is list else [key])):
            self.refuse("selects by more than the names of columns from")
        return key


class _Indexer(Value):
    has_real_model = False

    def index(self, key: Any) -> Any:
        return self.model(key)


class Frame(_Pandas):
    """A frame or a series that the dataset holds, or some of its columns: those at `positions` in its `blocks`."""

    def __init__(self, trace: Trace, model: Any, blocks: list[Any] | None = None, positions: Any = 0) -> None:
        super().__init__(trace, model)
        self._blocks, self._chosen, trace.is_slow_singly = blocks or list(blocks_of_frame(model)), positions, True
        if blocks is None:
            trace.kept += model.axes, self._blocks
            trace.watch(_identities, model, by_value=True)
            self._chosen = 0 if _is_series(model) else _positions(model.columns)

    def index(self, key: Any) -> Any:
        self.trace.rely_on(self.model, "__getitem__")
        if _is_series(self.model):
            return self._select(self.model, key, by_label=True)
        key = self._names(key)
        return Frame(self.trace, self.model[key], self._blocks, self._chosen[key])

    def _indexer(self, name: str, key: Any) -> Any:
        return self._select(getattr(self.model, name), key, _INDEXERS[name])

    def _values(self, model: Any) -> Any:
        if not _is_series(self.model):
            return _Indexer(self.trace, partial(self._select, model, by_label=False))
        ((array, column),) = self._places([self._chosen])
        if type(model) is not np.ndarray or model.dtype != array.dtype:
            self.refuse("casts all of")
        return Whole(self.trace, array[:, column])

    def _select(self, real: Any, key: Any, by_label: bool) -> Any:
        row, *rest = key if type(key) is tuple else (key,)
        is_window = type(row) is slice and not by_label
        if not (is_window or type(row) is StandIn) or not varies(row) or len(rest) > 1:
            self.refuse("takes anything but the sample's row from")
        rest = constants(rest)
        model = real[(models(row), *rest) if rest else models(row)]
        chosen = (self._chosen.loc if by_label else self._chosen.iloc)[rest[0]] if rest else self._chosen
        if is_window:
            window = _Window(self.trace, model, chosen, partial(self._pick, places_in(self, row, len(self.model))))
            return window._values(model) if type(model) is np.ndarray else window
        return _result(
            self.trace, model, chosen, partial(self._pick, self._locator(rows_of(self.trace, row), by_label))
        )

    def _locator(self, row: Rows, by_label: bool) -> Callable[[list[Picked]], Any]:
        read, labels, size = row.as_index(), self.model.index, len(self.model)
        if not by_label or (type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)):
            slot = self.trace.add(lambda slots: (within(read(slots), size, not by_label), None))
        elif labels.dtype == np.int64 and labels.is_unique:
            slot = self.trace.add(lambda slots: (within(labels.get_indexer(read(slots)), size, False), None))
        else:
            self.refuse("looks for the index among the labels of")
        return lambda slots: slots[slot][0]

    def _places(self, positions: list[int]) -> list[tuple[Any, int]]:
        """For each, an array of rows by columns, and its column there."""
        places = {}
        for values, owned in self._blocks:
            is_plain = type(values) is np.ndarray and values.dtype.kind in "biuf"
            array = np.atleast_2d(values).T if is_plain else None
            places.update({position: (array, column) for column, position in enumerate(owned)})
        if any(places[position][0] is None for position in positions):
            self.trace.decline("reads a column that doesn't hold plain numbers")
        return [places[position] for position in positions]

    def _pick(self, rows: Callable[[list[Picked]], Any], chosen: Any, model: Any) -> Rows:
        places = self._places(chosen if type(chosen) is list else [chosen])
        if type(chosen) is not list:
            column = places[0][0][:, places[0][1]]
            return Rows.made_by(self.trace, lambda slots: (column, rows(slots)), column.dtype, model)
        runs = [list(run) for _, run in groupby(enumerate(places), lambda each: (id(each[1][0]), each[1][1] - each[0]))]
        arrays = [run[0][1][0][:, run[0][1][1] : run[-1][1][1] + 1] for run in runs]
        # A row of mixed columns holds objects, which only a cast makes an array of numbers.
        dtype = np.result_type(*arrays) if model.dtype == object else layout(self.trace, model)[0]
        if not all(map(can_cast, {dtype, *(array.dtype for array in arrays)})):
            self.trace.decline("casts a column of float16 or uint64, which the libraries round in different ways")

        def step(slots: list[Picked]) -> Picked:
            wanted = rows(slots)
            if len(arrays) == 1:
                return take(arrays[0], wanted, dtype), None
            return np.concatenate([take(array, wanted, dtype) for array in arrays], 1), None

        return Rows(self.trace, self.trace.add(step), dtype, model.shape, model)


def _result(trace: Trace, model: Any, chosen: Any, pick: Pick) -> Value:
    if _is_series(model):
        return _Row(trace, model, chosen, pick)
    return pick(chosen.tolist() if _is_series(chosen) else int(chosen), model)


class _Window(_Pandas):
    """Neighbouring rows. `pick` gives those of all the samples, one after another."""

    def __init__(self, trace: Trace, model: Any, chosen: Any, pick: Pick) -> None:
        super().__init__(trace, model)
        self._chosen, self._pick = chosen, pick

    def index(self, key: Any) -> Any:
        self.trace.rely_on(self.model, "__getitem__")
        if _is_series(self.model):
            self.refuse("looks among the labels of")
        key = self._names(key)
        return _Window(self.trace, self.model[key], self._chosen[key], self._pick)

    def _indexer(self, name: str, key: Any) -> Any:
        self.refuse("selects again from a slice of")

    def _values(self, model: Any) -> Rows:
        (dtype, shape), chosen = layout(self.trace, model), self._chosen
        read = self._pick(chosen.tolist() if _is_series(chosen) else int(chosen), model[0]).reader()
        return Rows.made_by(self.trace, lambda slots: (read(slots).reshape(-1, *shape), None), dtype, model)


class Labels(Value):
    """An Index, which can't change."""

    def constant(self) -> Any:
        return self.model.tolist()

    def length(self) -> int:
        return len(self.model)

    def iterate(self) -> Iterator[Any]:
        return map(self.trace.wrap, self.constant())


class _Row(_Pandas):
    """A sample's row, or some of it. Only the columns that are used are read."""

    def __init__(self, trace: Trace, model: Any, chosen: Any, pick: Pick) -> None:
        super().__init__(trace, model)
        self._chosen, self._pick = chosen, pick
        if not isinstance(model.dtype, np.dtype):
            self.refuse(f"reads {model.dtype} from")

    def describe(self) -> str:
        return "a frame's row"

    def _narrowed(self, change: Callable[[Any], Any]) -> Value:
        return _result(self.trace, change(self.model), change(self._chosen), self._pick)

    def index(self, key: Any) -> Any:
        self.trace.rely_on(self.model, "__getitem__")
        return self._narrowed(lambda series: series[constants(key)])

    def _indexer(self, name: str, key: Any) -> Any:
        return self._narrowed(lambda series: getattr(series, name)[constants(key)])

    def as_rows(self) -> Rows:
        return self._pick(self._chosen.tolist(), self.model.to_numpy())

    def _values(self, model: Any) -> Rows:
        rows = self.as_rows()
        return rows if model.dtype == self.model.dtype else rows.becomes(model)

    def attribute(self, name: str) -> Any:
        if name not in ("drop", "astype", "tolist", "to_list"):
            return super().attribute(name)
        self.trace.rely_on(self.model, name)
        return Method(self.trace, {"drop": self._drop, "astype": self._astype}.get(name, self._tolist))

    def _drop(self, labels: Any) -> Any:
        return self._narrowed(lambda series: series.drop(constants(labels)))

    def _tolist(self) -> Rows:
        return self.as_rows().becomes(self.model.tolist())

    def _astype(self, dtype: Any) -> Any:
        model = self.model.astype(constants(dtype))
        rows = self.as_rows().becomes(model.to_numpy())
        return _Row(self.trace, model, _positions(model.index), lambda chosen, part: rows.selected((chosen,), part))
