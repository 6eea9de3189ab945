"""Carrying an exception out of a worker with its type, its fields and its traceback.

Pickle alone won't do: it calls the class with `args`, which fails or garbles the message wherever a
class has a constructor of its own.
"""

import pickle
import traceback
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

from loaderpool._errors import add_note, ignoring, show

from . import by_value

_MOST_CAUSES = 8


class WorkerTraceback(Exception):
    """The last `__cause__` of an exception from a worker. Its text is the traceback there."""

    __module__ = "loaderpool"


class PackedError:
    """Unpickles as the exception."""

    def __init__(self, error: BaseException, text: str = "", depth: int = 0) -> None:
        kind = type(error)
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        slots = {
            name: getattr(error, name)
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType) and not name.startswith("__")
            # A built-in's unset field reads as None, and setting that would change its message.
            if hasattr(error, name) and (base.__module__ != "builtins" or getattr(error, name) is not None)
            if (base, name) != (AttributeError, "obj")  # which may be the whole dataset
        }
        if not text:
            text = "".join(traceback.format_exception(error))
            notes = "\n".join(map(str, vars(error).get("__notes__", [])))
            text += "" if notes in text else notes  # Python 3.10 doesn't print notes
        cause = error.__cause__ if depth < _MOST_CAUSES else None
        self._arguments = (
            # A class with its own __reduce__ may have fields that only it knows about.
            _dumps(error) if _reducer(kind) is not _reducer(builtin) else None,
            [(_dumps(base), base.__module__, base.__qualname__) for base in kind.__mro__],
            [_portable(argument) for argument in error.args],
            {name: _portable(value) for name, value in slots.items()},
            {name: _portable(value) for name, value in vars(error).items()},
            text if cause is None else PackedError(cause, text, depth + 1),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._arguments


_Portable = tuple[bytes | None, str]


def _reducer(kind: type) -> object:
    return kind.__reduce__


def _dumps(value: Any) -> bytes | None:
    with ignoring(Exception):
        return by_value.dumps(value)
    return None


def _portable(value: Any) -> _Portable:
    return _dumps(value), show(value)


def _loads(data: bytes | None, otherwise: Any) -> Any:
    with ignoring(Exception):
        return otherwise if data is None else pickle.loads(data)
    return otherwise


def _descendants(kind: type) -> Iterator[type]:
    for child in list[type](type.__subclasses__(kind)):
        yield child
        yield from _descendants(child)


def _candidates(lineage: list[tuple[bytes | None, str, str]]) -> Iterator[type[BaseException]]:
    for data, module, name in lineage:
        kind = _loads(data, None)
        if kind is None:
            # A class defined in a function can't be pickled, but a forked worker got it from this process.
            same = [c for c in _descendants(BaseException) if (c.__module__, c.__qualname__) == (module, name)]
            kind = same[-1] if same else None
        if isinstance(kind, type) and issubclass(kind, BaseException) and kind not in (Exception, BaseException):
            yield kind


def _blank(lineage: list[tuple[bytes | None, str, str]], arguments: tuple[Any, ...]) -> BaseException:
    for kind in _candidates(lineage):
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        with ignoring(Exception):
            error: BaseException = builtin.__new__(kind, *arguments)
            return error
    return Exception() if lineage[0][1:] == ("builtins", "Exception") else RuntimeError()


def _unpack(
    whole: bytes | None,
    lineage: list[tuple[bytes | None, str, str]],
    arguments: list[_Portable],
    slots: dict[str, _Portable],
    fields: dict[str, _Portable],
    cause: BaseException | str,
) -> BaseException:
    error = _loads(whole, None)
    if not isinstance(error, BaseException):
        args = tuple(_loads(*argument) for argument in arguments)
        error = _blank(lineage, args)
        object.__setattr__(error, "args", args)
        for name, value in slots.items():
            with ignoring(AttributeError, TypeError):
                object.__setattr__(error, name, _loads(*value))
    vars(error).update({name: _loads(*value) for name, value in fields.items()})
    if type(error).__qualname__ != lineage[0][2]:
        add_note(error, f"In the worker it was a {lineage[0][2]}, which can't be rebuilt in this process.")
    object.__setattr__(error, "__cause__", WorkerTraceback("\n" + cause.rstrip()) if isinstance(cause, str) else cause)
    return error
