"""Generators that a dataset owns. Each worker gets a copy, and so the same draws."""

import pickle
import zlib
from typing import Any

from . import generators
from .transform_seeds import is_outside_transforms
from .walk import walk

_MOST_VISITED = 300


class OwnedGenerators:
    """Those of transforms are left out if they are `reseeded`."""

    def __init__(self, roots: dict[str, Any], reseeded: bool) -> None:
        found = walk(roots, _MOST_VISITED, is_outside_transforms) if reseeded else walk(roots, _MOST_VISITED)
        self._access = {
            path: access
            for path, value in found
            if "Random" in (name := type(value).__name__) or name == "Generator"
            if not generators.is_global(value) and (access := generators.access(value))
        }
        self._states = {path: access.get() for path, access in self._access.items()}

    def moves(self) -> dict[str, tuple[int, int]]:
        """A digest of the state before and after, for each that has changed since it was found."""
        now = {path: access.get() for path, access in self._access.items()}
        return {path: (_digest(old), _digest(now[path])) for path, old in self._states.items() if old != now[path]}

    def restore(self) -> None:
        for path, access in self._access.items():
            access.set(self._states[path])


def _digest(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))
