"""Going through the objects that a dataset is made of, breadth first and within a budget. None of their code is run.

It follows attributes, items, class attributes, closures and the globals that the program's own code reads.
"""

import dis
import functools
import gc
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from loaderpool._compat import Known, package_of, parts_of_frame
from loaderpool._errors import ignoring, show

MOST_OBJECTS = 10_000
_NEAR = 32  # a container with more objects than this in it may be the data itself, and waits for all else
_SCANNED = 256  # so does one with more items of any kind
_SCALAR_IDS = frozenset(map(id, (int, float, complex, bool, str, bytes, type(None))))  # not every class can be hashed
# The standard library's other objects are locks, files and the like, which change by themselves.
_PLAIN_MODULES = frozenset({"argparse", "collections", "configparser", "types"})
_NEVER_ENTERED = frozenset(
    {
        "logging",
        "loaderpool._base",
        "loaderpool._engine",
        "loaderpool._pipeline.iterator",
        "torch.utils.data.dataloader",
    }
)
_WRAPPING = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}


class Kind(Enum):
    """How an object holds its parts."""

    ATTRIBUTE = auto()  # in its `__dict__`
    ITEM = auto()
    VARIABLE = auto()  # a function's
    OTHER = auto()  # in slots, say

    @property
    def is_computed(self) -> bool:
        """Whether such a view is made anew each time, and isn't the object's own container."""
        return self in (Kind.VARIABLE, Kind.OTHER)


class Place(NamedTuple):
    """The way to an object from one of the roots, which have no `owner`."""

    owner: "Place | None"
    kind: Kind
    key: Any

    def __str__(self) -> str:
        if self.kind is Kind.VARIABLE:
            return str(self.key)
        return f"{self.owner}[{show(self.key)}]" if self.kind is Kind.ITEM else f"{self.owner}.{self.key}"


Views = dict[Kind, Any]  # each a dict, list, tuple, set or deque


def is_scalar(value: Any) -> bool:
    return id(type(value)) in _SCALAR_IDS


def is_programs(module: object) -> bool:
    """Whether it is the program's own code, and no library's."""
    path = str(vars(sys.modules.get(str(module), sys)).get("__file__"))
    package = package_of(module)
    return package not in sys.stdlib_module_names and package != "loaderpool" and "-packages/" not in path


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that it reads, and all its names. `self.labels` has nothing to do with a global `labels`."""
    inner = [_names_in(each) for each in code.co_consts if type(each) is CodeType]
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return sum((each[0] for each in inner), (*read,)), sum((each[1] for each in inner), code.co_names)


def _variables(function: FunctionType) -> dict[str, Any]:
    found = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with ignoring(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    if is_programs(function.__globals__.get("__name__")):
        read, names = _names_in(function.__code__)
        for name in filter(function.__globals__.__contains__, read):
            value = found[name] = function.__globals__[name]
            if type(value) is ModuleType and is_programs(value.__name__):
                found.update({f"{name}.{each}": vars(value)[each] for each in names if each in vars(value)})
    return found


class _Layout(NamedTuple):
    """Where the instances of one class keep their parts."""

    has_dict: bool
    slots: dict[str, Any]
    has_items: bool
    classes: list[type]  # whose own attributes count too


def _layout_of(kind: type, everywhere: bool) -> _Layout:
    bases, module = kind.__mro__, package_of(kind.__module__)
    has_items = issubclass(kind, dict | list | tuple | set | frozenset | deque)
    is_closed = not everywhere and module in sys.stdlib_module_names and module not in _PLAIN_MODULES
    if is_closed or issubclass(kind, ModuleType) or any(str(base.__module__) in _NEVER_ENTERED for base in bases):
        return _Layout(False, {}, has_items, [])
    getter = next((vars(base)["__dict__"] for base in bases if "__dict__" in vars(base)), None)
    slots = {
        name: member
        for base in bases
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }
    # A lazy proxy has a property there.
    has_dict = type(getter) in (GetSetDescriptorType, MemberDescriptorType)
    return _Layout(has_dict, slots, has_items, _open_classes(bases))


def _open_classes(bases: Iterable[type]) -> list[type]:
    tops = ((base, package_of(base.__module__)) for base in bases)
    return [base for base, top in tops if top not in sys.stdlib_module_names and top not in ("torch", "numpy")]


def _slots(value: Any, members: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name, member in members.items():
        with ignoring(AttributeError):
            found[name] = member.__get__(value)
    return found


def entries(view: Any) -> Iterator[tuple[Any, Any]]:
    """Whatever a subclass makes of iterating."""
    if issubclass(type(view), dict):
        return iter(dict.items(view))
    base: Any = next(each for each in (list, tuple, set, frozenset, deque) if issubclass(type(view), each))
    return enumerate(base.__iter__(view))


def _spread(view: Any) -> Iterator[tuple[Any, Any]]:
    """In an order of which every beginning is spread over the whole."""
    is_indexed = type(view) in (list, tuple)
    items = view if is_indexed else list(islice(entries(view), 0, None, len(view) // MOST_OBJECTS + 1))
    size = len(items)
    step = next(each for each in range(int(size * 0.618), size + 1) if math.gcd(each, size) == 1)
    for at in (number * step % size for number in range(size)):
        yield (at, items[at]) if is_indexed else items[at]


@dataclass
class _Far:
    """A long container, which is left once `patience` of its items in a row have been of no interest."""

    place: Place
    items: Iterator[tuple[Any, Any]]
    patience: int = _NEAR


class Explorer:
    """Iterating gives each object once, with its place and its views. Long containers come last, and take turns.

    Args:
        everywhere: Enters the standard library's objects too.
        spread: Takes a long container's items from all over it, and not from its start.
    """

    def __init__(self, everywhere: bool = False, spread: bool = False) -> None:
        self._everywhere, self._items = everywhere, _spread if spread else entries
        self._near: deque[tuple[Place, Any]] = deque()
        self._far: deque[_Far] = deque()
        self._from: _Far | None = None
        self._seen: dict[int, Any] = {}
        self.functions: set[FunctionType] = set()
        self._layouts: dict[int, tuple[type, _Layout]] = {}

    def add(self, place: Place, value: Any) -> None:
        if not is_scalar(value):
            self._near.append((place, value))

    def add_items(self, place: Place, items: list[Any]) -> None:
        """Those of a container that it can't enter."""
        self._enter(place, items, {Kind.ITEM: items})

    def start_at(self, roots: dict[str, Any]) -> "Explorer":
        for name, value in roots.items():
            self.add(Place(None, Kind.VARIABLE, name), value)
        return self

    def is_named(self, name: str) -> bool:
        """By the program's own functions that have been found."""
        own = (each for each in self.functions if is_programs(each.__globals__.get("__name__")))
        return any(name in _names_in(each.__code__)[1] for each in own)

    def keep_looking(self) -> None:
        """The latest object was of interest, and so the long container that led to it is."""
        if self._from is not None:
            self._from.patience = _NEAR

    @property
    def is_in_long_container(self) -> bool:
        return self._from is not None

    def leave_long_containers(self) -> None:
        self._far.clear()

    @property
    def is_cut_short(self) -> bool:
        return len(self._seen) >= MOST_OBJECTS

    def __iter__(self) -> Iterator[tuple[Place, Any, Views]]:
        while (self._near or self._far) and not self.is_cut_short:
            if not self._near:
                self._take_from_afar()
                continue
            place, value = self._near.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                yield place, value, (views := self.views(value))
                with ignoring(RuntimeError):  # another thread is changing it
                    self._enter(place, value, views)

    def _take_from_afar(self) -> None:
        self._from = far = self._far.popleft()
        with ignoring(StopIteration, RuntimeError, IndexError):
            if far.patience:
                key, value = next(far.items)
                far.patience -= 1
                self.add(Place(far.place, Kind.ITEM, key), value)
                self._far.append(far)

    def _layout(self, kind: type) -> _Layout:
        if id(kind) not in self._layouts:
            self._layouts[id(kind)] = kind, _layout_of(kind, self._everywhere)
        return self._layouts[id(kind)][1]

    def views(self, value: Any) -> Views:
        kind = type(value)
        if kind is dict or kind is list or kind is tuple:
            return {Kind.ITEM: value}
        if kind is FunctionType:
            self.functions.add(value)
            return {Kind.VARIABLE: _variables(value)}
        if issubclass(kind, type):
            # `vars` gives a read-only proxy of that dict.
            return {Kind.ATTRIBUTE: gc.get_referents(vars(value))[0]} if _open_classes([value]) else {}
        if type(kind) is type and kind in _WRAPPING:
            return {Kind.OTHER: {name: getattr(value, name) for name in _WRAPPING[kind]}}
        if Known.PANDAS.includes(value):
            return {Kind.OTHER: parts_of_frame(value)}
        if Known.TRAINER.includes(value) or Known.STANDALONE_TRAINER.includes(value):
            # It leads to all that training changes. This much is what datasets read.
            return {Kind.OTHER: {"current_epoch": value.current_epoch} if self.is_named("current_epoch") else {}}
        has_dict, slots, has_items, _ = self._layout(kind)
        views: Views = {Kind.ATTRIBUTE: object.__getattribute__(value, "__dict__")} if has_dict else {}
        return views | ({Kind.OTHER: _slots(value, slots)} if slots else {}) | ({Kind.ITEM: value} if has_items else {})

    def _enter(self, place: Place, value: Any, views: Views) -> None:
        is_class = issubclass(type(value), type)
        for kind, view in views.items():
            parts = list(islice(entries(view), _SCANNED + 1 if kind is Kind.ITEM else MOST_OBJECTS))
            objects = [(key, part) for key, part in parts if id(type(part)) not in _SCALAR_IDS]
            if kind is Kind.ITEM and (len(parts) > _SCANNED or len(objects) > _NEAR):
                self._far.append(_Far(place, self._items(view)))
            else:
                objects = _members(value, objects) if is_class else objects
                self._near.extend((Place(place, kind, key), part) for key, part in objects)
        if views and type(value) is not dict and not is_class and not Known.PANDAS.includes(value):
            for number, base in enumerate(self._layout(type(value)).classes):
                if id(base) not in self._seen:
                    self._near.append((Place(place, Kind.OTHER, _class_key(number)), base))

    def part(self, owner: Any, place: Place) -> Any:
        """What is at the last step of `place`. Raises LookupError."""
        if place.kind is Kind.OTHER:
            for number, base in enumerate(self._layout(type(owner)).classes):
                if place.key == _class_key(number):
                    return base
        view = self.views(owner)[place.kind]
        if issubclass(type(view), dict) and dict.__contains__(view, place.key):
            return dict.__getitem__(view, place.key)
        if type(view) in (list, tuple):
            return view[place.key]
        raise LookupError(place.key)


def _class_key(number: int) -> str:
    return "__class__" + ".__base__" * number


def is_special(name: Any) -> bool:
    """Python keeps such attributes of a class for itself, and adds some late."""
    return type(name) is str and name.startswith("__") and name.endswith("__")


def _members(kind: type, members: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A class's data, and of the program's own classes the methods, but for the constructor, which has had its turn."""
    is_own = is_programs(kind.__module__)
    return [
        (name, member)
        for name, member in members
        if (is_own and name != "__init__" if hasattr(type(member), "__get__") else not is_special(name))
    ]


def find(roots: dict[str, Any], wanted: Callable[[Any], object], everywhere: bool = False) -> dict[str, Any]:
    """The objects that are `wanted`, by their places."""
    explorer, found = Explorer(everywhere).start_at(roots), dict[str, Any]()
    for place, value, _ in explorer:
        if wanted(value):
            name = str(place)
            found[f"{name}[{len(found)}]" if name in found else name] = value
        elif not Known.DATASET.includes(value):
            continue
        explorer.keep_looking()
    return found
