"""`python -m loaderpool` puts this folder on PYTHONPATH, so that every Python that the program starts runs this.

It imports nothing of ours until the program has imported torch.
"""

import importlib.machinery
import importlib.util
import os
import sys


class _InstallAfterTorch:
    _searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # The program may start another Python, which lacks us.
        if spec is not None and spec.loader is not None and importlib.util.find_spec("loaderpool") is not None:
            execute = spec.loader.exec_module

            def execute_then_install(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                if getattr(module, "__name__", None) == name:
                    importlib.import_module("loaderpool.torch._install").install()

            spec.loader.exec_module = execute_then_install  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _InstallAfterTorch())
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

# The module that this one hides.
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
