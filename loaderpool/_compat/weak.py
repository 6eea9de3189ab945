"""A weak collection that runs no Python code when a member dies.

WeakSet does, and a Ctrl-C that lands in its callback is printed as "Exception ignored" and lost.
"""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class WeakBag(Generic[_T]):
    def __init__(self) -> None:
        self._references: dict[weakref.ref[_T], None] = {}

    def add(self, member: _T) -> None:
        for reference in list(self._references):
            if reference() is None:
                self._references.pop(reference, None)
        self._references[weakref.ref(member)] = None

    def __iter__(self) -> Iterator[_T]:
        return iter([member for reference in list(self._references) if (member := reference()) is not None])
