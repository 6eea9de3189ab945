"""Classes and functions that a fresh interpreter can't find by name: lambdas, closures, and those of a notebook.

They go to a worker by value. What comes back names them by a number, so that it arrives as the user's own class.
"""

import functools
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import IO, Any

from loaderpool._compat import cpython

_Token = tuple[int, int]
_by_token: "weakref.WeakValueDictionary[_Token, Any]" = weakref.WeakValueDictionary()
received: dict[int, _Token] = {}  # in a worker, by id
_kept_alive: list[Any] = []


def _is_found_by_name(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    if value.__module__ == "__main__" and not (getattr(module, "__spec__", None) or hasattr(module, "__file__")):
        return False
    try:
        return functools.reduce(getattr, value.__qualname__.split("."), module) is value
    except AttributeError:
        return False


def dump_for_worker(value: Any, file: IO[bytes], reduce_first: Callable[[Any], Any]) -> object:
    """Keep the result until the worker has started. It holds temporaries whose descriptors are yet to be passed."""
    pickler = make_pickler(file, reduce_first)
    pickler.dump(value)
    pickler.dump(pickler.sent)  # which the pickler remembers, so these are only references
    return pickler


def make_pickler(file: IO[bytes], reduce_first: Callable[[Any], Any]) -> Any:
    """For a process on this machine, which imports the main module and can be passed descriptors."""
    return _pickler_class(cpython.FORKING_REDUCERS, _is_found_by_name, reduce_first)(file, 4)


def make_remote_pickler(file: IO[bytes], reduce_first: Callable[[Any], Any], set_aside: Any = None) -> Any:
    return _pickler_class({}, lambda value: False, reduce_first)(file, 5, set_aside)


def _pickler_class(
    reducers: dict[type, Any], by_name: Callable[[Any], bool], reduce_first: Callable[[Any], Any]
) -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        # It would read a whole text file into memory, where an error says to open it in the worker.
        dispatch_table = {**cloudpickle.Pickler.dispatch_table, **reducers}  # noqa: RUF012
        del dispatch_table[io.TextIOWrapper]

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.sent: dict[_Token, Any] = {}

        def reducer_override(self, value: Any) -> Any:
            if not (type(value) is FunctionType or issubclass(type(value), type)):
                return reduce_first(value)
            reduced = NotImplemented if by_name(value) else super().reducer_override(value)
            if reduced is not NotImplemented and value.__module__ != "builtins":
                token = os.getpid(), id(value)
                _by_token[token] = self.sent[token] = value
            return reduced

    return Pickler


def load_in_worker(file: IO[bytes]) -> Any:
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    accept(unpickler.load())
    return value


def accept(sent: dict[_Token, Any]) -> None:
    """In a worker, with what a pickler has `sent` by value."""
    for token, each in sent.items():
        _by_token[token], received[id(each)] = each, token
        _kept_alive.append(each)


def reduce(value: Any) -> Any:
    """A pickler's `reducer_override`, in a worker."""
    return (_find, (received[id(value)],)) if id(value) in received else NotImplemented


def _find(token: _Token) -> Any:
    return _by_token[token]


def dumps(value: Any) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    reducer_override = staticmethod(reduce)
