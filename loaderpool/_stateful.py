"""Iterating a sampler or stream that may have its own `state_dict`, by torchdata's protocol."""

from collections.abc import Iterator
from typing import Any

from loaderpool import _plain


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


class Pass:
    """One pass over `iterable`, from the start or from a snapshot."""

    def __init__(self, iterable: Any, snapshot: str | None) -> None:
        self._iterable = iterable
        self._saved = {} if snapshot is None else _plain.loads(snapshot)
        self._items: Iterator[Any] | None = None
        self._holders = {"iterable": iterable} if has_state(iterable) else {}
        self.no_snapshot_because: str | None = None
        self._load("iterable")

    def _load(self, name: str) -> None:
        if name not in self._saved:
            return
        if name not in self._holders:
            raise ValueError(
                f"The loaded state holds the state of the {name} of a {type(self._iterable).__name__}, "
                "which has no load_state_dict() now."
            )
        self._holders[name].load_state_dict(self._saved[name])

    def items(self) -> Iterator[Any]:
        if self._items is None:
            self._items = iter(self._iterable)
            if self._items is not self._iterable and has_state(self._items):
                self._holders["iterator"] = self._items
            self._load("iterator")
        return self._items

    def forget_iterator(self) -> None:
        self._holders.pop("iterator", None)

    def after_first_read(self) -> None:
        # A Hugging Face stream would start from the loaded state again in every later pass.
        if self._saved and getattr(self._iterable, "_starting_state_dict", None):
            self._iterable._starting_state_dict = None

    def snapshot(self) -> str | None:
        """None if there is no state. A state that can't be kept must not stop a loop that never saves one."""
        if not self._holders:
            return None
        try:
            return _plain.dumps({name: holder.state_dict() for name, holder in self._holders.items()})
        except Exception as error:
            self._holders = {}
            self.no_snapshot_because = f"The state_dict() of {type(self._iterable).__name__} can't be saved: {error}"
            return None
