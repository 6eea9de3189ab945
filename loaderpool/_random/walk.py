"""The search for the transforms that a seed reseeds. It runs none of their code.

What it finds, and in which order, decides what a seed gives. So it stays as it is, and other searches use `explorer`.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from loaderpool._compat import package_of
from loaderpool._errors import ignoring, show
from loaderpool._objects import MOST_ATTRIBUTES, SCALARS, attributes, variables_of

ENTRY_POINTS = "__getitem__", "__getitems__", "__iter__", "__call__", "forward"
_ITEMS = 32  # of a list or dict, which may be the data itself
_PARTS = 1024  # of a list of datasets or transforms
_SCALAR_IDS = frozenset(map(id, SCALARS))  # not every class can be hashed


def _named_parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is FunctionType:
        yield from variables_of(value)
    elif kind is MethodType:
        yield from ((f"{path}.__self__", value.__self__), (path, value.__func__))
    elif kind is functools.partial:
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif kind.__module__ != "builtins":
        yield from ((f"{path}.{name}", part) for name, part in attributes(value).items())
        for base in kind.__mro__[:-1]:
            if package_of(base.__module__) not in ("torch", "typing", "collections", "abc"):
                for name, part in list(islice(vars(base).items(), MOST_ATTRIBUTES)):
                    if name in ENTRY_POINTS or not (type(part) is FunctionType or name.startswith("_")):
                        yield f"{path}.{name}", part


def _items(path: str, value: Any, enter: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    is_dict = issubclass(type(value), dict)
    items = iter(dict.items(value)) if is_dict else enumerate(value)
    taken = list(islice(items, _ITEMS))
    if path.endswith(".datasets") or not all(enter(part) for _, part in taken):
        taken += islice(items, _PARTS - _ITEMS)
    return [(f"{path}[{show(key)}]", part) for key, part in taken if _leads_on(part)]


def _leads_on(value: Any) -> bool:
    return id(type(value)) not in _SCALAR_IDS and not issubclass(type(value), type | ModuleType)


def walk(roots: dict[str, Any], most: int, enter: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[str, Any]]:
    """Up to `most` objects, each with its path. Attributes come before the items of containers.

    A container that holds something which isn't to be entered is searched further than others.
    """
    named, containers, seen = deque(roots.items()), deque[tuple[str, Any]](), set[int]()
    while len(seen) < most and (named or containers):
        if not named:
            with ignoring(Exception):  # another thread may be changing it
                named.extend(_items(*containers.popleft(), enter))
            continue
        path, value = named.popleft()
        if _leads_on(value) and id(value) not in seen:
            seen.add(id(value))
            yield path, value
            with ignoring(Exception):
                if enter(value):
                    named.extend(part for part in _named_parts(path, value) if _leads_on(part[1]))
                    if issubclass(type(value), dict) or type(value) is list or type(value) is tuple:
                        containers.append((path, value))
