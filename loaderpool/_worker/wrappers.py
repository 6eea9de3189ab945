"""Whether to ask a dataset for whole batches.

A wrapper that forwards unknown attributes also forwards `__getitems__`, and would then never be asked for a sample.
"""

import inspect
from typing import Any

from loaderpool._compat import framework

_PASSING_ON = (
    (lambda self, index: self.inner[index]).__code__,
    (lambda self, index: self.inner[int(index)]).__code__,
    (lambda self, index: self.inner.__getitem__(index)).__code__,
)


def batched_getter(dataset: Any) -> Any:
    """Its `__getitems__`, or None if it has none, or that would bypass a `__getitem__`."""
    return None if _bypasses(dataset) else getattr(dataset, "__getitems__", None) or None


def _bypasses(dataset: Any) -> bool:
    if not (getitems := getattr(dataset, "__getitems__", None)):
        return False
    if inspect.getattr_static(dataset, "__getitems__", None) is not None:
        return (inner := framework().wrapped(dataset)) is None or any(map(_bypasses, inner))
    if (own := getattr(type(dataset), "__getitem__", None)) is None:
        return False
    inner = _passes_on_to(dataset, own)
    return inner is dataset or getattr(inner, "__getitems__", None) != getitems or _bypasses(inner)


def _passes_on_to(dataset: Any, method: Any) -> Any:
    """The attribute, if the method is no more than `return self.attribute[index]`."""
    if inspect.isfunction(method):
        code = method.__code__
        if any((code.co_code, code.co_names[1:]) == (each.co_code, each.co_names[1:]) for each in _PASSING_ON):
            return getattr(dataset, code.co_names[0], None)
    return None
