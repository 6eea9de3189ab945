"""Hearing that the tensor library has just been imported."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .frameworks import LIBRARY, is_loaded


class _ImportWatch(threading.local):
    """A dataset may import the library inside `__getitem__`, and ask for its worker or draw on the next line."""

    on_this_thread: Callable[[], object] | None = None
    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != LIBRARY or self._searching:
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
                if module.__name__ == name and (then := self.on_this_thread or _on_any_thread):
                    then()

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec


import_watch = _ImportWatch()
_on_any_thread: Callable[[], object] | None = None


def watch_import(on_any_thread: Callable[[], object] | None = None) -> bool:
    """Returns whether the import is yet to come.

    The watch is never taken off `sys.meta_path`, since an import on another thread would then skip a finder.
    """
    global _on_any_thread
    _on_any_thread = on_any_thread or _on_any_thread
    if LIBRARY not in sys.modules and import_watch not in sys.meta_path:
        sys.meta_path.insert(0, import_watch)
    return not is_loaded()
