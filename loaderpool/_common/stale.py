"""Noticing that a dataset was changed after persistent workers took their copies of it."""

import dis
import re
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from .errors import ignoring
from .tree import SCALARS
from .walk import ENTRY_POINTS, attributes, walk

_MOST_VISITED = 100
_SHORT = 16
_LIST_CHANGES = "append", "extend", "insert", "pop", "clear"


def _identify(function: Any) -> Any:
    """A function or transform that is made anew for each epoch is still the same one."""
    if type(function) is partial:
        return _identify(function.func)
    if type(function) is MethodType:
        return _identify(function.__func__)
    if type(function) is FunctionType:
        return function.__code__
    return function if issubclass(type(function), type | BuiltinFunctionType) else type(function)


def _plain(value: Any) -> Any:
    """What can be compared of a value, or NotImplemented. NaN would never equal itself."""
    if type(value) in SCALARS or issubclass(type(value), np.number):
        return value if value == value else "nan"
    if type(value) in (list, tuple):
        return [None if type(part) in (list, tuple) else _plain(part) for part in value[:_SHORT]], len(value)
    return _identify(value) if callable(value) else NotImplemented


def _defaults(kind: type) -> dict[str, Any]:
    """Such as `epoch = 0` in the body of the class."""
    bases = reversed(kind.__mro__[:-1]) if kind.__module__ != "builtins" else ()
    members = {name: value for base in bases for name, value in vars(base).items() if name[:2] != "__"}
    return {name: value for name, value in members.items() if type(value) in SCALARS}


class WorkersCopy:
    """The plain attributes of a dataset and a collate_fn, as they were when the workers started."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._function = _identify(collate_fn)
        self._classes: dict[str, type] = {}
        self._values: dict[tuple[str, str], Any] = {}
        for path, value in walk({"dataset": dataset, "collate_fn": collate_fn}, _MOST_VISITED):
            with ignoring(Exception):
                for name, part in (_defaults(type(value)) | attributes(value)).items():
                    self._classes[path], self._values[path, name] = type(value), _plain(part)

    def find_change(self, dataset: Any, collate_fn: Any, told_epoch: bool) -> str | None:
        """The path of something that has changed, which the workers read and don't set themselves."""
        now = WorkersCopy(dataset, collate_fn)
        with ignoring(Exception):
            if now._function != self._function:
                return "collate_fn"
            if changed := [key for key, value in now._values.items() if self._values.get(key, value) != value]:
                uses = _Uses(now._classes.values(), ENTRY_POINTS)
                if told_epoch:
                    uses.assigned |= _Uses(now._classes.values(), ["set_epoch"]).assigned
                return next((".".join(key) for key in changed if uses.depend_on(now._classes[key[0]], *key)), None)
        return None


class _Uses:
    """The attributes that some methods use, with those that they may call."""

    def __init__(self, classes: Iterable[type], entry_points: Iterable[str]) -> None:
        self.assigned: set[str] = set()
        self._read: set[tuple[object, str]] = set()  # each with its owner: a class for `self`, or else a name
        self._names = list(entry_points)
        bases = {base for kind in classes for base in kind.__mro__}
        for name in self._names:
            for base in bases:
                member = vars(base).get(name)
                if type(function := member.fget if type(member) is property else member) is FunctionType:
                    self._add(base, function.__code__)

    def _add(self, base: type, code: CodeType) -> None:
        for constant in code.co_consts:
            if type(constant) is CodeType:
                self._add(base, constant)
        for before, step in pairwise(dis.get_instructions(code)):
            owner = str(before.argval[-1] if type(before.argval) is tuple and before.argval else before.argval)
            if step.opname == "STORE_ATTR":
                self.assigned.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self._read.add((base if owner == "self" else owner, step.argval))
                self.assigned |= {owner} if step.argval in _LIST_CHANGES else set()
                self._names += [] if step.argval in self._names else [step.argval]

    def depend_on(self, kind: type, path: str, name: str) -> bool:
        root, *steps = re.sub(r"\[.*?\]", "", path).split(".")
        owners = *kind.__mro__, (steps or [root])[-1]
        is_reached = all(step in self._names for step in steps)
        return is_reached and name not in self.assigned and any((owner, name) in self._read for owner in owners)
