"""How messages name a value, a field, a sample or a batch."""

import operator
import reprlib
from collections.abc import Sequence
from typing import Any

from .handlers import ignoring


class _Short(reprlib.Repr):
    def repr_instance(self, value: Any, level: int) -> str:
        """reprlib's own would swallow a signal handler's exception."""
        text = f"<a {type(value).__name__}>"
        with ignoring(Exception):
            text = repr(value)
        half = (self.maxother - 3) // 2
        return text if len(text) <= self.maxother else f"{text[:half]}...{text[-half:]}"


_short = _Short()
_short.maxlist, _short.maxstring, _short.maxother = 12, 300, 100


def show(value: Any) -> str:
    return _short.repr(value)


def clean_index(key: Any) -> Any:
    """A NumPy or torch integer as a plain one; any other key as it is."""
    if type(key) is not int and hasattr(key, "__index__"):
        with ignoring(Exception):
            return operator.index(key)
    return key


def field_name(path: Sequence[Any], root: str = "sample") -> str:
    return root + "".join(f"[{show(step)}]" for step in path[:8]) + ("..." if len(path) > 8 else "")


def batch_of(indices: Sequence[Any] | None) -> str:
    if indices is None:
        return "a batch of its stream"
    if not len(indices):
        return "a batch"
    return f"the batch of samples {show([clean_index(key) for key in indices[:13]])}"


def summary(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
