"""A worker's answer to one task."""

from typing import Any

from loaderpool import _codec
from loaderpool._native.descriptor import Descriptor
from loaderpool._native.memory import Lease
from loaderpool._protocol import Notes


class Reply:
    """Holds a message, or else a value: the batch or the error. Dropping it frees its slab."""

    __slots__ = ("busy_ns", "file", "kind", "message", "notes", "number", "samples", "size", "value", "worker")

    def __init__(self, worker: int, kind: int, number: int, samples: int, busy_ns: int, notes: Notes | None) -> None:
        self.worker = worker
        self.kind = kind
        self.number = number
        self.samples = samples
        self.busy_ns = busy_ns
        self.notes = notes
        self.value: Any = None
        self.message: bytes | Lease | None = None
        self.size = 0
        self.file: Descriptor | None = None  # of the slab under the message

    def take(self, lend: bool = True) -> Any:
        """The value, which the reply then no longer holds."""
        value, message = self.value, self.message
        self.value = self.message = self.file = None
        return value if message is None else _codec.decode(message, self.size, lend)
