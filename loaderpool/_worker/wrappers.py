"""A wrapper that forwards unknown attributes also forwards `__getitems__`, and is then never asked for a sample."""

import dis
import inspect
from typing import Any

_HARMLESS = {"__getitem__", "int", "len", "AssertionError", "IndexError"}
_COMPUTING = "BINARY_", "UNARY_", "INPLACE_", "BUILD_", "UNPACK_", "STORE_SUBSCR", "DELETE_"  # on any Python


def _only_passes_on(method: Any) -> bool:
    """Whether it is `return self.inner[index]`, with perhaps a check of the index."""
    if not inspect.isfunction(method):
        return True
    names, steps = set(method.__code__.co_names), list(dis.get_instructions(method))
    computing = [step for step in steps if step.opname.startswith(_COMPUTING)]
    return len(names - _HARMLESS) == 1 and len(computing) + ("__getitem__" in names) == 1


def bypass_warnings(dataset: Any, getitems: Any) -> list[str]:
    kind, owner = type(dataset), getattr(getitems, "__self__", dataset)
    if owner is dataset or inspect.getattr_static(dataset, "__getitems__", None) is not None:
        return []
    if _only_passes_on(getattr(kind, "__getitem__", None)):
        return []
    return [
        f"{kind.__name__}.__getitem__ is never called: its __getattr__ forwards __getitems__ to a "
        f"{type(owner).__name__}, and the loader asks that for whole batches. Set `__getitems__ = None` in "
        f"{kind.__name__}, or define it there."
    ]
