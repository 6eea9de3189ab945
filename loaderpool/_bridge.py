"""The core's one way to torch, which it uses only once the user's program has imported it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_hooks: Any = None


def load() -> Any:
    """The module loaderpool.torch._hooks. Imports torch."""
    global _hooks
    if _hooks is None:
        _hooks = importlib.import_module("loaderpool.torch._hooks")
    return _hooks


def hooks() -> Any:
    """`load()` if torch is in use, else None."""
    return _hooks if _hooks is not None or sys.modules.get("torch") is None else load()


class ImportWatch:
    """While entered, calls `then` as soon as torch has been imported.

    A dataset may import torch inside `__getitem__`, and ask for the worker or draw on the next line.
    """

    def __init__(self, then: Callable[[], object]) -> None:
        self._then = then
        self._searching = False

    def __enter__(self) -> None:
        if "torch" not in sys.modules:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._then()

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
