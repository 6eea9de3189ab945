"""Telling whether a library still runs the functions that it wrote.

A function is known by the file and name of its code, which `functools.wraps` doesn't copy. So nothing has to be
remembered from before the program could patch it. In doubt a function counts as patched, which only costs speed.
"""

import builtins
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial, wraps
from itertools import repeat
from operator import attrgetter, itemgetter
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from loaderpool._errors import ignoring, raise_if_from_handler

_Finding = tuple[Any, list[str], bool]  # a module, class or object, some of its names, and whether all are unpatched

_ALIASES = {("Module", "__call__"): "_wrapped_call_impl"}  # methods that torch defines under another name
_hooks: dict[Any, Any] = {}  # each with the function that it stands in front of


def hook(kind: type, name: str, make: Callable[[Any], Any]) -> None:
    """Puts `make(original)` in the place of a class's own method or property. That counts as unpatched.

    Only ever in a worker, and never on top of a patch. It is never taken out, since a patch may come on top of it.
    """
    if (original := vars(kind).get(name)) is not None and original not in _hooks and _is_own(kind, name):
        ours = make(original)
        _hooks[ours] = original
        setattr(kind, name, wraps(original)(ours) if type(ours) is FunctionType else ours)


def unhooked(member: Any) -> Any:
    return _hooks.get(member, member) if type(member) in (FunctionType, property) else member


def is_from_package(member: Any, name: str, package: str) -> bool:
    """For a member of a class whose methods are defined all over its package."""
    member = member.fget if type(member) is property else member
    if type(member) in (MethodDescriptorType, WrapperDescriptorType, GetSetDescriptorType):
        return bool(member.__name__ == name or name.startswith("__"))
    folder = os.path.dirname(getattr(sys.modules.get(package), "__file__", None) or "?/") + os.sep
    return type(member) is FunctionType and member.__code__.co_filename.startswith(folder)


def is_defined_as(value: Any, module: str, qualified_name: str) -> bool:
    if type(value) is FunctionType:
        return (
            value.__code__.co_filename == getattr(sys.modules.get(module), "__file__", None)
            and value.__code__.co_name == qualified_name.rpartition(".")[2]
            and value.__qualname__ == qualified_name
        )
    if type(value) is BuiltinFunctionType or isinstance(value, type):
        return (value.__module__, value.__name__) == (module, qualified_name)
    return False


def _is_own(owner: Any, name: str) -> bool:
    """Whether a module or class has nothing of that name, or what its own source defines."""
    if isinstance(owner, ModuleType):
        return name not in vars(owner) or is_defined_as(vars(owner)[name], owner.__name__, name)
    for holder in owner.__mro__:
        if name in holder.__dict__:
            member = unhooked(holder.__dict__[name])
            return (
                _is_own_function(holder, name, member)
                if type(member) is FunctionType
                else _is_own_member(holder, name, member)
            )
    return True


def _is_own_member(holder: type, name: str, member: Any) -> bool:
    if type(member) in (MethodDescriptorType, WrapperDescriptorType):
        return member.__name__ == name and issubclass(holder, member.__objclass__)
    if type(member) in (staticmethod, classmethod, property):
        member = member.fget if type(member) is property else member.__func__
    defined = _ALIASES.get((holder.__name__, name), name)
    return is_defined_as(member, holder.__module__, f"{holder.__qualname__}.{defined}")


_is_own_function = lru_cache(256)(_is_own_member)


def is_unpatched(value: Any, *methods: str) -> bool:
    """Whether each of the methods that it has is still the one that its class, or a base, defines."""
    return vars(value).keys().isdisjoint(methods) and all(map(_is_own, repeat(type(value)), methods))


class Watch:
    """Tells whether some attributes are still as they were, quickly enough to be asked for every sample."""

    def __init__(self, places: Iterable[tuple[Any, Iterable[str]]]) -> None:
        self._getters: list[tuple[Callable[[Any], Any], Any]] = []
        self._absent: list[tuple[Any, str]] = []
        for owner, names in places:
            self._absent += [(owner, name) for name in names if not hasattr(owner, name)]
            if present := [sys.intern(name) for name in names if hasattr(owner, name)]:
                is_module = isinstance(owner, ModuleType)
                self._getters += [(itemgetter(*present), vars(owner)) if is_module else (attrgetter(*present), owner)]
        self._were = [get(owner) for get, owner in self._getters]

    def is_unchanged(self) -> bool:
        for owner, name in self._absent:
            if hasattr(owner, name):
                return False
        try:
            return [get(owner) for get, owner in self._getters] == self._were
        except (AttributeError, KeyError) as error:  # `ignoring` would take longer than all the rest
            raise_if_from_handler(error)
            return False


class Originals:
    """Functions that a shortcut stands in for. They are examined again whenever one has been replaced."""

    def __init__(self, examine: Callable[[], Iterable[_Finding]]) -> None:
        self._examine = examine
        self._latest: tuple[Watch, bool] | None = None

    @classmethod
    def of(cls, value: Any, *methods: str) -> "Originals":
        return cls(lambda: [(value, list(methods), is_unpatched(value, *methods))])

    @classmethod
    def listed(cls, table: Mapping[str, str]) -> "Originals":
        """Each key is a module or `module:Class`, and its value has the names that are used from there.

        `name=module` or `name=module:function` is one that it imports. What the installed version lacks is left out.
        """
        return cls(partial(_examine_table, table))

    def are_intact(self) -> bool:
        if (latest := self._latest) is None or not latest[0].is_unchanged():
            findings = list(self._examine())
            latest = self._latest = Watch(each[:2] for each in findings), all(each[2] for each in findings)
        return latest[1]


def resolve(path: str) -> Any:
    """None if the installed version has no such thing."""
    with ignoring(ImportError, AttributeError):
        return pkgutil.resolve_name(path if ":" in path else f"{path}:")
    return None


def _examine_table(table: Mapping[str, str]) -> Iterator[_Finding]:
    for path, words in table.items():
        if (owner := resolve(path)) is not None:
            sources = dict(word.partition("=")[::2] for word in words.split())
            names = [name for name in sources if hasattr(owner, name) or name in vars(builtins)]
            is_real = isinstance(owner, ModuleType | type)  # and not a mock
            yield owner, names, is_real and all(_is_from(owner, name, sources[name]) for name in names)


def _is_from(owner: Any, name: str, source: str) -> bool:
    if not source:
        return _is_own(owner, name)
    module, _, function = source.partition(":")
    value = getattr(owner, name)
    return is_defined_as(value, module, function) if function else value is sys.modules.get(module)
