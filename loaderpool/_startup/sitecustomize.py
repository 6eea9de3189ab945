"""`python -m loaderpool` puts this folder on PYTHONPATH, so that every Python that the program starts runs this.

It imports nothing of ours until the program has imported torch.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys

_NONE_RAN = b"""
No loader ran on loaderpool's engine, so --stats has nothing to show. If the program does use a DataLoader, a launcher
may have replaced PYTHONPATH, or run it on another machine. Call loaderpool.torch.install() in the training script.
"""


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


def _say_if_none_ran(pid: int, path: str, name: str) -> None:
    try:
        if os.getpid() == pid and os.readlink(path).startswith(f"/memfd:{name}") and not os.stat(path).st_size:
            os.write(2, _NONE_RAN)
    except OSError:  # the program has closed the file, or its stderr
        pass


# `_report.py` explains the file. Handlers run in reverse, so this one follows multiprocessing's wait for its children.
_path, _, _name = os.environ.get("LOADERPOOL_STATS_SIGN", "").partition(" ")
if _name and os.path.dirname(_path) == os.path.realpath("/proc/self/fd"):
    atexit.register(_say_if_none_ran, os.getpid(), _path, _name)

sys.meta_path.insert(0, _InstallAfterTorch())
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

# The module that this one hides.
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
