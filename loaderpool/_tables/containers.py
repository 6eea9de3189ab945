"""A dataset's own lists, tuples, ranges and dicts."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loaderpool._native.rows import numbers_in, within

from .arrays import span_of, varies
from .rows import Rows, layout, rows_of
from .trace import MISSING, Picked
from .values import Method, Value, constants, models, shown

_MOST_ITEMS = 256  # that are looked at one by one


class _Container(Value):
    def length(self) -> int:
        length: int = self.trace.watch(len, self.model, by_value=True)
        return length

    def truth(self) -> bool:
        return bool(self.length())

    def _check_length(self) -> None:
        if self.length() > _MOST_ITEMS:
            self.refuse("goes through all of")

    def _item(self, key: Any) -> Any:
        return self.trace.watch(operator.getitem, self.model, key)

    def _first_item(self, place: Rows) -> tuple[Any, np.dtype[Any]]:
        model = self.model[place.model]
        if type(model) not in (int, float, list) and not isinstance(model, np.number):
            self.trace.decline(f"takes a {type(model).__name__} from {self.describe()}")
        return model, layout(self.trace, model)[0]


class Items(_Container):
    def index(self, key: Any) -> Any:
        if type(key) is slice and not varies(key):
            return self._listed()[constants(key)]
        if not varies(key):
            return self.trace.wrap(self._item(constants(key)))
        if type(key) is slice:
            return self._window(key)
        place, items = rows_of(self.trace, key), self.model
        read, (model, dtype) = place.as_index(), self._first_item(place)
        kept = _copied(model)

        def step(slots: list[Picked]) -> Picked:
            return numbers_in(items, within(read(slots), len(items), True), kept), None

        return Rows.made_by(self.trace, step, dtype, model)

    def _window(self, key: slice) -> Rows:
        items, (start, length) = self.model, span_of(self, key, len(self.model))
        read, (first, dtype), model = start.as_index(), self._first_item(start), items[models(key)]
        kept, offsets = _copied(first), np.arange(length, dtype=np.int64)
        if len(model) != length:
            self.refuse("takes a slice that leaves")

        def step(slots: list[Picked]) -> Picked:
            starts = within(read(slots), len(items) - length + 1, False)
            found = numbers_in(items, (starts[:, None] + offsets).ravel(), kept)
            return found.reshape(len(starts), length, *found.shape[1:]), None

        return Rows.made_by(self.trace, step, dtype, model)

    def _listed(self) -> Sequence[Any]:
        self._check_length()
        items = [self.trace.wrap(self._item(place)) for place in range(self.length())]
        return items if type(self.model) is list else tuple(items)

    def iterate(self) -> Iterator[Any]:
        return iter(self._listed())

    def contains(self, item: Any) -> bool:
        return item in self._listed()

    def constant(self) -> Any:
        return self.model if type(self.model) is range else constants(self._listed())

    def as_rows(self) -> Rows:
        return rows_of(self.trace, list(self.constant()))


class Entries(_Container):
    def index(self, key: Any) -> Any:
        if not varies(key):
            return self.trace.wrap(self._item(constants(key)))
        place, entries = rows_of(self.trace, key), self.model
        read, (model, dtype) = place.as_index(), self._first_item(place)
        kept = _copied(model)

        def step(slots: list[Picked]) -> Picked:
            found = [entries[each] for each in read(slots).tolist()]
            return numbers_in(found, np.arange(len(found), dtype=np.int64), kept), None

        return Rows.made_by(self.trace, step, dtype, model)

    def iterate(self) -> Iterator[Any]:
        self._check_length()
        return iter([self.trace.wrap(key) for key in self.trace.watch(tuple, self.model, by_value=True)])

    def contains(self, item: Any) -> bool:
        return self.trace.watch(dict.get, self.model, constants(item), MISSING) is not MISSING

    def attribute(self, name: str) -> Any:
        if name == "get":
            return Method(self.trace, lambda key, other=None: self.index(key) if self.contains(key) else other)
        return mapping_method(self, name) if name in VIEWS else super().attribute(name)


VIEWS = "keys", "values", "items"


def mapping_method(mapping: Value, name: str) -> Method:
    from_values = {"keys": dict.keys, "values": dict.values, "items": dict.items}[name]
    return Method(mapping.trace, lambda: from_values({key: shown(mapping.index(key)) for key in mapping.iterate()}))


def _copied(model: Any) -> Any:
    """The program may change the list that was the model."""
    return [_copied(each) for each in model] if type(model) is list else model
