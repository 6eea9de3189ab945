"""What tracing a `__getitem__` leaves: the steps that make a batch, and all that must still hold for them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from loaderpool._compat import is_from_package, package_of
from loaderpool._native.rows import Irregular

Picked = tuple[Any, Any]  # an array, and which of its rows are the samples'. None if all are
Step = Callable[[list[Picked]], Picked]  # it gets what the earlier steps gave, after the indices

MISSING = object()
_MOST_STEPS = 256
_MOST_WATCHED = 1024


class Declined(Exception):
    """There is no shortcut. The text says why."""


class Trace:
    """`wrap(trace, value)` gives what the traced code gets in the place of a real value."""

    def __init__(self, wrap: Callable[["Trace", Any], Any]) -> None:
        self._wrap = wrap
        self._steps: list[Step] = []
        self._seen: dict[tuple[Any, ...], Any] = {}
        self._same: list[tuple[Callable[[], Any], Any]] = []
        self._equal: list[tuple[Callable[[], Any], Any]] = []
        self.kept: list[Any] = []  # what is watched by its id, so that the id isn't used again
        self.is_slow_singly = False  # a library takes long over each sample
        self.refusal: Declined | None = None  # kept, since C code may swallow it

    def wrap(self, value: Any) -> Any:
        return self._wrap(self, value)

    def decline(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Declined(reason)
        raise self.refusal

    def add(self, step: Step) -> int:
        """Returns the slot of its result. It runs even if nothing uses that, since it may find an error."""
        if len(self._steps) == _MOST_STEPS:
            self.decline(f"takes more than {_MOST_STEPS} steps")
        self._steps.append(step)
        return len(self._steps)

    def watch(self, read: Callable[..., Any], *arguments: Any, by_value: bool = False) -> Any:
        """What `read` gives. It has to give the same object for each batch, or with `by_value` an equal one."""
        if (key := (read, *map(id, arguments))) not in self._seen:
            if len(self._seen) == _MOST_WATCHED:
                self.decline(f"reads more than {_MOST_WATCHED} settings")
            self._seen[key] = read(*arguments)
            (self._equal if by_value else self._same).append((partial(read, *arguments), self._seen[key]))
        return self._seen[key]

    def rely_on(self, model: Any, *names: str) -> None:
        """Declines unless these members of a library's object are the library's own."""
        if (package := package_of((kind := type(model)).__module__)) not in ("builtins", "numpy"):  # those are fixed
            for name in names:
                if not is_from_package(self.watch(getattr, kind, name, None), name, package):
                    self.decline(f"uses {kind.__name__}.{name}, which the program has replaced")

    def run(self, indices: Any) -> list[Picked]:
        for read, was in self._same:
            if read() is not was:
                raise Irregular("something that __getitem__ reads has changed")
        for read, was in self._equal:
            if read() != was:
                raise Irregular("something that __getitem__ reads has changed")
        slots: list[Picked] = [(indices, None)]
        for step in self._steps:
            slots.append(step(slots))
        return slots
