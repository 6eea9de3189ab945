"""Finding which part of a value can't be pickled."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from loaderpool._errors import ignoring, show
from loaderpool._objects import tree, variables_of

_MOST_VISITED = 1_000_000


def blame(roots: dict[str, Any], value: Any, make_pickler: Callable[[io.BytesIO], Any]) -> tuple[str, Any]:
    """The path from one of `roots` to the object at which pickling `value` fails, and that object."""
    pickler, last = make_pickler(io.BytesIO()), deque([value], 1)
    usual = getattr(pickler, "persistent_id", lambda part: None)

    def note(part: Any) -> Any:
        last.append(part)
        return usual(part)

    pickler.persistent_id = note
    with ignoring(Exception):
        pickler.dump(value)
    with ignoring(Exception):
        queue, seen = deque(roots.items()), set[int]()
        while queue and len(seen) < _MOST_VISITED:
            where, part = queue.popleft()
            if part is last[0]:
                return where, part
            if id(part) not in seen:
                seen.add(id(part))
                queue.extend((where + step, child) for step, child in _parts(part))
    return f"something in the {' or '.join(roots)}, or a global that its code uses", last[0]


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):  # other containers may compute their items
        yield from ((f"[{show(key)}]", part) for key, part in tree.children(value) if type(part) not in tree.SCALARS)
    if isinstance(value, type):
        return
    if isinstance(value, FunctionType):
        yield from ((f".{name}", part) for name, part in variables_of(value))
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    wrapped = ["func", "args", "keywords"] if isinstance(value, partial) else ["__self__"] * callable(value)
    for name in *getattr(value, "__dict__", ()), *slots, *wrapped:
        yield f".{name}", getattr(value, name, None)
