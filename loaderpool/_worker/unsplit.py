"""Evidence that a stream doesn't split itself among the workers. `_order/unsplit.py` weighs it."""

from hashlib import blake2b
from typing import Any

from loaderpool._batch import encode
from loaderpool._changes import Change, fingerprint
from loaderpool._compat import Generator
from loaderpool._errors import ignoring
from loaderpool._objects import find
from loaderpool._protocol import UnsplitEvidence, worker_info
from loaderpool._random import as_generator

from .stream_cursor import Add

_COMPARED = 16  # items, at the least
# Workers that read from one of these get different items, even if those are equal.
_DEALERS = frozenset({"multiprocessing.queues", "multiprocessing.connection", "multiprocessing.managers", "socket"})


def _modules(value: Any) -> set[str]:
    return {str(base.__module__) for base in type(value).__mro__}


def _is_shared(value: Any) -> bool:
    return any(module in _DEALERS or module.startswith("multiprocessing.") for module in _modules(value))


def is_seeding(change: Change) -> bool:
    return isinstance(change.new, Generator) or bool(as_generator(change.new))


class EvidenceCollector:
    """Of one pass over a stream that hasn't asked which worker it is in."""

    def __init__(self, stream: Any, compares: bool, may_be_split: bool) -> None:
        self._stream, self._may_be_split = stream, may_be_split
        self._shared: list[Any] | None = None
        self._digests: list[bytes | None] = []
        self._items = 0 if compares else _COMPARED

    @property
    def is_comparing(self) -> bool:
        return self._items < _COMPARED

    def noting(self, add: Add) -> Add:
        self._digests = []

        def note_and_add(item: Any) -> None:
            if len(self._digests) < _COMPARED and not worker_info.asked:
                found = None
                with ignoring(Exception):
                    found = fingerprint(item)
                self._digests.append(found.digest if found and found.is_exact else None)
            add(item)

        return note_and_add

    def _shared_objects(self) -> list[Any]:
        if self._shared is None:
            self._shared = list(find({"dataset": self._stream}, _is_shared).values())
        return self._shared

    def of_batch(self, batch: Any, items: int) -> UnsplitEvidence | None:
        """The items tell best, since a collate_fn may draw. The batch has to do if they can't be seen through."""
        self._items += items
        if not self._shared_objects():  # through which the workers may claim their parts
            with ignoring(Exception):
                data = encode(batch).to_bytes() if None in self._digests else b"".join(filter(None, self._digests))
                return UnsplitEvidence(blake2b(data).digest(), self.is_comparing)
        self._items = _COMPARED
        return None

    def at_end(self) -> UnsplitEvidence | None:
        shared = self._shared_objects()
        if any(_modules(each) & _DEALERS for each in shared):
            return None
        return UnsplitEvidence(b"", False, may_be_split=self._may_be_split or bool(shared))
