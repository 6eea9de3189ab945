"""Albumentations' and MONAI's transforms, which keep generators of their own and so ignore the global seeds.

With a seed they are looked for at each epoch's start, in the dataset, the `collate_fn` and the variables that their
code uses. Each one that is found is reseeded for every batch, which takes some tens of microseconds.
"""

import contextlib
import dataclasses
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from loaderpool._compat import package_of
from loaderpool._errors import ignoring
from loaderpool._native.keys import derive
from loaderpool._objects import attributes

from . import generators
from .walk import walk

_MOST_VISITED = 3000


def _seed_albumentations(transform: Any, key: int) -> None:
    # Its set_random_seed would give every step of a Compose the same draws.
    transform.set_random_state(np.random.default_rng(key), random.Random(key))


def _seed_monai(transform: Any, key: int) -> None:
    transform.set_random_state(seed=key >> 32)


_LIBRARIES: dict[str, tuple[Callable[[Any, int], None], str]] = {
    "albumentations": (_seed_albumentations, "random_generator"),
    "monai": (_seed_monai, "R"),
}
_known: dict[int, "_Transform"] = {}  # by id, for as long as the transform lives


def library_of(value: Any) -> str | None:
    for base in type(value).__mro__:
        if "set_random_state" in vars(base) and (library := package_of(base.__module__)) in _LIBRARIES:
            return library
    return None


def is_outside_transforms(value: Any) -> bool:
    """A transform seeds its own steps. Some of MONAI's datasets can be seeded too, and don't."""
    return library_of(value) is None or any(base.__name__ == "Dataset" for base in type(value).__mro__)


class _Transform:
    """`origin` is equal for transforms that the user seeded alike."""

    def __init__(self, transform: Any) -> None:
        self._seed, self._attribute = _LIBRARIES[library_of(transform) or ""]
        self._left: Any = self  # the generator that we last gave it
        self.origin: object = None
        weakref.finalize(transform, _known.pop, id(transform), None)

    def notice_users_seed(self, transform: Any) -> None:
        if (own := vars(transform).get(self._attribute)) is not self._left:
            self.origin = object() if (access := generators.access(own)) is None else repr(access.get())

    def seed(self, transform: Any, group: int, key: int) -> None:
        with contextlib.suppress(dataclasses.FrozenInstanceError):
            self._seed(transform, derive(key, group))
        self._left = vars(transform).get(self._attribute)


def _steps_of(transform: Any, depth: int = 0) -> Iterator[int]:
    for step in attributes(transform).get("transforms", ()) if depth < 32 else ():
        yield id(step)
        yield from _steps_of(step, depth + 1)


def find_seeders(roots: dict[str, Any]) -> list[Callable[[int], None]]:
    """For each transform, a function that seeds it from a key.

    Transforms that the user seeded alike, as for an image and its mask, stay alike.
    """
    if not any(library in sys.modules for library in _LIBRARIES):
        return []
    found = [value for _, value in walk(roots, _MOST_VISITED, is_outside_transforms) if library_of(value)]
    steps, seeders, groups = set[int](), list[Callable[[int], None]](), dict[object, int]()
    for transform in found:
        with ignoring(TypeError):
            steps.update(_steps_of(transform))
    for transform in (each for each in found if id(each) not in steps):
        with ignoring(TypeError):  # it has slots, and so no generator of its own
            known = _known.get(id(transform)) or _known.setdefault(id(transform), _Transform(transform))
            known.notice_users_seed(transform)
            seeders.append(partial(known.seed, transform, groups.setdefault(known.origin, len(groups))))
    return seeders
