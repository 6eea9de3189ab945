"""What a forked worker has of its parent's settings, for one that isn't forked."""

import importlib
import os
import pickle
import sys
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from loaderpool._batch import dump_plain
from loaderpool._common import FLAGS, framework, ignoring, is_special

_IMPORTED_MAIN = "__mp_main__"

_frameworks: Any = None  # its settings, which wait for its import


@dataclass
class LibrarySettings:
    """These hold on another machine too."""

    framework: Any = field(default_factory=lambda: framework().settings())
    numpy_errors: Any = field(default_factory=np.geterr)
    flags: dict[tuple[str, str], Any] = field(
        default_factory=lambda: {
            flag: getattr(sys.modules[flag[0]], flag[1]) for flag in FLAGS if flag[0] in sys.modules
        }
    )

    def apply(self) -> None:
        global _frameworks
        _frameworks = self.framework
        apply_to_framework()
        np.seterr(**{kind: "warn" if mode in ("call", "log") else mode for kind, mode in self.numpy_errors.items()})
        for (module, name), value in self.flags.items():
            with ignoring(ImportError):
                setattr(importlib.import_module(module), name, value)


def apply_to_framework() -> None:
    """As soon as it is imported, since a module or a `__setstate__` may split the data by the rank."""
    if _frameworks is not None:
        framework().take_settings(_frameworks)


def _constants() -> dict[str, bytes]:
    found = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if not (is_special(name) or callable(value)) and (pickled := dump_plain(value)) is not None:
            found[name] = pickled
    return found


@dataclass
class Settings:
    libraries: LibrarySettings = field(default_factory=LibrarySettings)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    # A notebook's main module isn't imported, and its functions bring their globals along.
    constants: dict[str, bytes] = field(
        default_factory=lambda: _constants() if hasattr(sys.modules["__main__"], "__file__") else {}
    )

    def apply(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if os.environ.get(name) != value})
        constants = {name: pickle.loads(pickled) for name, pickled in self.constants.items()}
        for variables in _globals_of_main():
            variables.update(constants)
        self.libraries.apply()


def _globals_of_main() -> list[dict[str, Any]]:
    """multiprocessing runs the main module elsewhere and keeps a copy of its globals, which its functions don't use."""
    main = vars(sys.modules["__main__"])
    if main["__name__"] != _IMPORTED_MAIN:
        return []
    classes = [each for each in main.values() if issubclass(type(each), type) and each.__module__ == _IMPORTED_MAIN]
    for member in [*main.values(), *(each for kind in classes for each in vars(kind).values())]:
        if type(member) is FunctionType and member.__globals__.get("__name__") == _IMPORTED_MAIN:
            return [main, member.__globals__]
    return [main]
