"""The program's own objects, classes, modules and functions. Their attributes are read without running any code."""

import sysconfig
from collections.abc import Iterator, Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .code import copy_for, fault_of
from .containers import VIEWS, mapping_method
from .trace import MISSING, Declined, Trace
from .values import StandIn, Value, models

_PLAIN_ACCESS = [kind.__getattribute__ for kind in (object, type, ModuleType, SimpleNamespace)]
_FUNCTIONS_IN_C = "builtin_function_or_method", "ufunc", "_ArrayFunctionDispatcher"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_library(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in file


def _member(kind: type, name: str, after: type | None = None) -> Any:
    order = kind.__mro__
    for holder in order if after is None else order[order.index(after) + 1 :]:
        if name in holder.__dict__:
            return holder.__dict__[name]
    return MISSING


def _own(owner: Any, name: str) -> Any:
    """Asking for an object's `__dict__` makes all its attributes slower for good, so that is the last resort."""
    if _member(type(owner), name) is not MISSING:
        return owner.__dict__.get(name, MISSING)
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return MISSING


class Function(Value):
    """Written in Python. `bound` has its first argument, if it is a method."""

    def __init__(self, trace: Trace, model: FunctionType, *bound: Any) -> None:
        super().__init__(trace, model)
        self._bound, self.has_real_model = bound, not bound

    def describe(self) -> str:
        return str(self.model.__qualname__ if self._bound else f"{self.model.__module__}.{self.model.__name__}")

    def truth(self) -> bool:
        return True

    def call(self, /, *arguments: Any, **named: Any) -> Any:
        code, arguments = self.model.__code__, (*self._bound, *arguments)

        def own_super(*given: Any) -> Any:
            kind = (
                self.model.__closure__[code.co_freevars.index("__class__")].cell_contents
                if not given
                else models(given[0])
            )
            return StandIn(Object(self.trace, models(given[1] if given else arguments[0]), after=kind))

        try:
            if fault := fault_of(code):
                self.trace.decline(
                    fault if self.model.__name__ == "__getitem__" else f"calls {self.describe()}, which {fault}"
                )
            return copy_for(self.trace, self.model, own_super)(*arguments, **named)
        except Declined as declined:
            if is_library(code.co_filename) and code.co_name != "__getitem__":  # how it works is no help
                declined.args = (f"calls {self.describe()}",)
            raise


class Object(Value):
    """With `after`, it is what `super()` gives in that class."""

    def __init__(self, trace: Trace, model: Any, after: type | None = None) -> None:
        super().__init__(trace, model)
        self._after, self.has_real_model = after, after is None

    def describe(self) -> str:
        kind = type(self.model)
        is_named = issubclass(kind, type | ModuleType) or kind.__name__ in _FUNCTIONS_IN_C
        return str(self.model.__name__) if is_named else super().describe()

    def _class_member(self, name: str) -> Any:
        return self.trace.watch(_member, self.trace.watch(type, self.model), name, self._after)

    def _bind(self, member: Any, name: str, *first: Any) -> Any:
        if type(member) is FunctionType:
            return Function(self.trace, member, *first)
        if type(member) is staticmethod:
            return self.trace.wrap(member.__func__)
        if type(member) is MemberDescriptorType and first:
            return self.trace.wrap(self.trace.watch(member.__get__, self.model))
        if member is MISSING or hasattr(type(member), "__get__"):
            self.refuse(f"uses the {'property ' * (type(member) is property)}{name} of")
        return self.trace.wrap(member)

    def _itself(self) -> Any:
        return self.trace.wrap(self.model) if self._after else StandIn(self)

    def has(self, name: str) -> bool:
        if not issubclass(type(self.model), type | ModuleType) and type(self.model).__dictoffset__:
            members = map(self._class_member, (name, "__getattr__"))
            is_plain = self._class_member("__getattribute__") in _PLAIN_ACCESS and self._after is None
            if is_plain and all(each is MISSING for each in (*members, self.trace.watch(_own, self.model, name))):
                return False
        self.attribute(name)
        return True

    def attribute(self, name: str) -> Any:
        if self.trace.watch(_member, type(self.model), "__getattribute__", None) not in _PLAIN_ACCESS:
            return super().attribute(name)
        if issubclass(type(self.model), type):
            return self._bind(self.trace.watch(_member, self.model, name), name)
        member = self._class_member(name)
        if self._after is None and not hasattr(type(member), "__set__") and type(self.model).__dictoffset__:
            own = self.trace.watch(_own, self.model, name)
            if own is not MISSING:
                return self.trace.wrap(own)
        if name in VIEWS and member is getattr(Mapping, name):
            return mapping_method(self, name)
        return self._bind(member, name, self._itself())

    def _special(self, name: str, doing: str, /, *arguments: Any, **named: Any) -> Any:
        if type(member := self._class_member(name)) is not FunctionType:
            self.refuse(doing)
        return Function(self.trace, member, self._itself()).call(*arguments, **named)

    def index(self, key: Any) -> Any:
        return self._special("__getitem__", "indexes", key)

    def call(self, /, *arguments: Any, **named: Any) -> Any:
        return self._special("__call__", "calls", *arguments, **named)

    def length(self) -> int:
        return self._special("__len__", "takes the length of")  # type: ignore[no-any-return]

    def iterate(self) -> Iterator[Any]:
        return self._special("__iter__", "loops over")  # type: ignore[no-any-return]

    def contains(self, item: Any) -> bool:
        return bool(self._special("__contains__", "searches", item))

    def truth(self) -> bool:
        if self._class_member("__bool__") is not MISSING:
            return bool(self._special("__bool__", "tests"))
        return self._class_member("__len__") is MISSING or bool(self.length())


def bound_method(trace: Trace, method: MethodType) -> Value:
    function, owner = method.__func__, method.__self__
    return Function(trace, function, trace.wrap(owner)) if type(function) is FunctionType else Object(trace, method)
