"""A dataset's own lists, tuples, ranges and dicts."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loaderpool._native.rows import Irregular, numbers_in, within

from .arrays import places_in, varies
from .rows import Rows, is_regular, layout, rows_of
from .trace import MISSING, Picked, Step, Trace
from .values import Method, Value, constants, models, shown

_MOST_NAMES = 4096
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


def _is_record(model: Any) -> bool:
    return type(model) in (tuple, dict) or (type(model) is list and not is_regular(model))


def _found(trace: Trace, slot: int, model: Any) -> Value:
    """`slot` has a list with an item for each sample."""
    if _is_record(model):
        return Record(trace, slot, model)
    return _numbers(trace, model, lambda slots: (slots[slot][0], np.arange(len(slots[slot][0]), dtype=np.int64)))


def _numbers(trace: Trace, model: Any, read: Step) -> Rows:
    """`read` gives a list, and the places in it."""
    if type(model) not in (int, float, list) and not isinstance(model, np.number):
        trace.decline(f"takes {Value(trace, model).describe()} from a list or dict")
    dtype, kept = layout(trace, model)[0], _copied(model)
    return Rows.made_by(trace, lambda slots: (numbers_in(*read(slots), kept), None), dtype, model)


class Record(Value):
    """A tuple, list or dict of each sample's own. `slot` has a list of them."""

    def __init__(self, trace: Trace, slot: int, model: Any) -> None:
        super().__init__(trace, model)
        kind, length = type(model), len(model)

        def check(slots: list[Picked]) -> Picked:
            items = slots[slot][0]
            if set(map(type, items)) != {kind} or set(map(len, items)) != {length}:
                raise Irregular("the items of a list differ in type or length")
            return items, None

        self._slot = trace.add(check)

    def index(self, key: Any) -> Any:
        slot, get = self._slot, operator.itemgetter(constants(key))
        return _found(self.trace, self.trace.add(lambda slots: (list(map(get, slots[slot][0])), None)), get(self.model))

    def length(self) -> int:
        return len(self.model)

    def iterate(self) -> Iterator[Any]:
        if type(self.model) is dict:  # each may have other keys
            return super().iterate()
        return iter([shown(self.index(place)) for place in range(self.length())])


def _looked_up(whole: Value, place: Rows) -> Value:
    read, get = place.as_index(), whole.model.__getitem__
    slot = whole.trace.add(lambda slots: (list(map(get, read(slots).tolist())), None))
    return _found(whole.trace, slot, get(place.model))


class Items(_Container):
    def index(self, key: Any) -> Any:
        if type(key) is slice and not varies(key):
            return self._listed()[constants(key)]
        if not varies(key):
            return self.trace.wrap(self._item(constants(key)))
        if type(key) is slice:
            return self._window(key)
        place, items = rows_of(self.trace, key), self.model
        read, model = place.as_index(), items[place.model]
        if _is_record(model):
            return _looked_up(self, place)
        return _numbers(self.trace, model, lambda slots: (items, within(read(slots), len(items), True)))

    def _window(self, key: slice) -> Rows:
        items, model = self.model, self.model[models(key)]
        places, (dtype, shape) = places_in(self, key, self.length()), layout(self.trace, model)
        read = _numbers(self.trace, model[0], lambda slots: (items, places(slots))).reader()
        return Rows.made_by(self.trace, lambda slots: (read(slots).reshape(-1, *shape), None), dtype, model)

    def _listed(self) -> Sequence[Any]:
        self._check_length()
        items = [self.trace.wrap(self._item(place)) for place in range(self.length())]
        return items if type(self.model) is list else tuple(items)

    def iterate(self) -> Iterator[Any]:
        return iter(self._listed())

    def contains(self, item: Any) -> bool:
        return item in self._listed()

    def constant(self) -> Any:
        if type(self.model) is list and len(self.model) <= _MOST_NAMES and set(map(type, self.model)) == {str}:
            return self.trace.watch(list, self.model, by_value=True)[:]
        return self.model if type(self.model) is range else constants(self._listed())

    def as_rows(self) -> Rows:
        return rows_of(self.trace, list(self.constant()))


class Entries(_Container):
    def index(self, key: Any) -> Any:
        if not varies(key):
            return self.trace.wrap(self._item(constants(key)))
        return _looked_up(self, rows_of(self.trace, key))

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
