"""Standing in front of a training framework's functions, where it offers no hook that serves."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def intercept(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """`ours` gets the original, and then the arguments. It has to pass on all that isn't about a loader of ours."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def both(*arguments: Any, **keywords: Any) -> Any:
        return ours(theirs, *arguments, **keywords)

    setattr(owner, name, both)
    if isinstance(owner, ModuleType):  # other modules may have imported it
        for module in list(sys.modules.values()):
            names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            if id(theirs) in map(id, list(names.values())):
                names.update({alias: both for alias, value in list(names.items()) if value is theirs})
