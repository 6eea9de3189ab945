"""Running the very code of a Python function, where its globals, closure and defaults are stand-ins too."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from .trace import MISSING, Trace

# By how an instruction's name starts: what would get past the stand-ins, or hide that they have declined.
_FORBIDDEN = {
    ("STORE_GLOBAL", "DELETE_GLOBAL"): "assigns to a global variable",
    ("IMPORT_",): "has an import",
    ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"): "has a try or a with",
    ("MATCH_",): "has a match",
    ("LOAD_BUILD_CLASS",): "defines a class",
}
_SPECIAL_NAMES = {"__getitem__", "__len__", "__call__"}


def _faults(code: CodeType, outer: frozenset[str]) -> Iterator[str]:
    """`outer` has the variables that outlive the call."""
    if special := [name for name in code.co_names if name.startswith("__") and name not in _SPECIAL_NAMES]:
        yield f"uses {special[0]}"
    loaded = MISSING
    for each in dis.get_instructions(code):
        yield from (reason for starts, reason in _FORBIDDEN.items() if each.opname.startswith(starts))
        if each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in outer:
            yield "assigns to a nonlocal variable"
        if each.opname == "IS_OP" and (loaded is not None or each.is_jump_target):
            yield "compares with `is`"
        loaded = each.argval if each.opname == "LOAD_CONST" else MISSING
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _faults(inner, outer & set(inner.co_freevars))


@lru_cache(256)
def fault_of(code: CodeType) -> str | None:
    return next(_faults(code, frozenset(code.co_freevars)), None)


class Globals(dict[str, Any]):
    """Python asks it for each name as that is needed."""

    def __init__(self, trace: Trace, function: Any, own_super: Callable[[], Any]) -> None:
        self._trace, self._function, self._own_super = trace, function, own_super

    def __missing__(self, name: str) -> Any:
        for names in self._function.__globals__, self._function.__builtins__:
            if (found := self._trace.watch(dict.get, names, name, MISSING)) is not MISSING:
                return self._own_super if found is super else self._trace.wrap(found)
        self._trace.decline(f"uses {name}, which isn't defined")


def copy_for(trace: Trace, function: FunctionType, own_super: Callable[..., Any]) -> FunctionType:
    code = trace.watch(getattr, function, "__code__")
    cells = [trace.watch(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    closure = tuple(CellType(trace.wrap(each)) for each in cells)
    copy = FunctionType(code, Globals(trace, function, own_super), closure=closure)
    if function.__defaults__:
        copy.__defaults__ = tuple(map(trace.wrap, trace.watch(getattr, function, "__defaults__")))
    if named := function.__kwdefaults__:
        copy.__kwdefaults__ = {name: trace.wrap(trace.watch(dict.get, named, name)) for name in named}
    return copy
