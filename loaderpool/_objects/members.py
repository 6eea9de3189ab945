"""What one object or function refers to, read without running any of its code."""

from collections.abc import Iterator
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from loaderpool._errors import ignoring

MOST_ATTRIBUTES = 256  # of one object. It bounds the search for transforms too, so what a seed gives depends on it


def attributes(value: Any) -> dict[str, Any]:
    """Its own, without asking its `__getattr__`, or the `__dict__` property that a lazy proxy has."""
    getter = next((vars(base)["__dict__"] for base in type(value).__mro__ if "__dict__" in vars(base)), None)
    if type(getter) not in (GetSetDescriptorType, MemberDescriptorType):
        return {}
    found = object.__getattribute__(value, "__dict__")
    return dict(list(islice(found.items(), MOST_ATTRIBUTES))) if type(found) is dict else {}


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Those that it closes over, and the globals that it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with ignoring(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    yield from (
        (name, function.__globals__[name]) for name in function.__code__.co_names if name in function.__globals__
    )
