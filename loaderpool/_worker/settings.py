"""What a forked worker has of its parent's settings, for one that isn't forked."""

import importlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaderpool._compat import FLAGS, framework
from loaderpool._errors import ignoring

from .main_module import MainModule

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


@dataclass
class Settings:
    main: MainModule
    libraries: LibrarySettings = field(default_factory=LibrarySettings)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    def apply(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if os.environ.get(name) != value})
        self.main.apply()
        self.libraries.apply()
