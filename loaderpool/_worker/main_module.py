"""What the program has set in its main module, for a worker that imports that anew and so skips the main guard.

That is numbers, text, paths, arrays, and containers and namespaces of those, up to 1 MiB each. A global that the
dataset's code assigns, such as a flag for its set-up, starts anew.
"""

import dis
import os
import pickle
import sys
from collections import deque
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from loaderpool._batch import dump_plain
from loaderpool._changes import fingerprint
from loaderpool._errors import ignoring
from loaderpool._objects import Explorer, is_special

from .open_files import identity_of

_IMPORTED_MAIN = "__mp_main__"


def _plain(variables: Mapping[str, Any]) -> dict[str, bytes]:
    found = {}
    for name, value in list(variables.items()):
        if not (is_special(name) or callable(value)) and (pickled := dump_plain(value)) is not None:
            found[name] = pickled
    return found


def _differing(sent: dict[str, bytes], own: Mapping[str, Any]) -> dict[str, Any]:
    """Another name may refer to a value that the worker has, so an equal one doesn't replace it."""
    values = {name: pickle.loads(pickled) for name, pickled in sent.items()}
    return {name: value for name, value in values.items() if name not in own or not _is_equal(value, own[name])}


def _is_equal(sent: Any, own: Any) -> bool:
    """Pickles of equal values differ in which of their strings are one object."""
    return (pickled := dump_plain(own)) is not None and fingerprint(pickle.loads(pickled)) == fingerprint(sent)


def _file_at(number: Any) -> tuple[int, int] | None:
    with ignoring(OSError, OverflowError):
        return identity_of(os.fstat(number)) if type(number) is int and number > 2 else None
    return None


def _assigned_by(roots: dict[str, Any]) -> set[str]:
    """The main module's globals that their code assigns, such as a flag for a set-up that each process has to do."""
    explorer = Explorer().start_at(roots)
    deque(explorer, 0)
    codes = (each.__code__ for each in explorer.functions if each.__globals__.get("__name__") == "__main__")
    return {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}


class MainModule:
    """Its plain globals, and its classes' plain attributes. A notebook's functions bring theirs along instead."""

    def __init__(self, roots: dict[str, Any]) -> None:
        main = sys.modules["__main__"]
        variables = dict(vars(main)) if hasattr(main, "__file__") else {}
        assigned = _assigned_by(roots) if variables else set()
        self._globals = _plain({name: value for name, value in variables.items() if name not in assigned})
        self._files = {name: file for name in self._globals if (file := _file_at(variables[name]))}
        self._classes = {name: _plain(vars(each)) for name, each in variables.items() if _is_class_of(each, "__main__")}

    def apply(self) -> None:
        main = vars(sys.modules["__main__"])
        constants = _differing(self._globals, main)
        for name, file in self._files.items():
            if _file_at(main.get(name)) == file:  # a descriptor, which has another number here
                constants.pop(name, None)
        for variables in _globals_of_main():
            variables.update(constants)
        for name, attributes in self._classes.items():
            if _is_class_of(kind := main.get(name), _IMPORTED_MAIN):
                for key, value in _differing(attributes, vars(kind)).items():
                    type.__setattr__(kind, key, value)


def _is_class_of(value: Any, module: str) -> bool:
    return issubclass(type(value), type) and value.__module__ == module


def _globals_of_main() -> list[dict[str, Any]]:
    """multiprocessing runs the main module elsewhere and keeps a copy of its globals, which its functions don't use."""
    main = vars(sys.modules["__main__"])
    if main["__name__"] != _IMPORTED_MAIN:
        return []
    classes = [each for each in main.values() if _is_class_of(each, _IMPORTED_MAIN)]
    for member in [*main.values(), *(each for kind in classes for each in vars(kind).values())]:
        if type(member) is FunctionType and member.__globals__.get("__name__") == _IMPORTED_MAIN:
            return [main, member.__globals__]
    return [main]
