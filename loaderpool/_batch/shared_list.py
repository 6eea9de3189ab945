"""`SharedList`: items that all workers read from one copy."""

import operator
import os
import pickle
import re
import sys
from array import array
from collections.abc import Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, TypeVar, overload

from loaderpool._errors import explain_limit
from loaderpool._native.descriptor import Descriptor, memory_file
from loaderpool._native.memory import Mapping

from .codec import decode, encode

T_co = TypeVar("T_co", covariant=True)


class SharedList(Sequence[T_co]):
    """A read-only sequence, held once in memory for all workers.

    Merely reading a Python list writes reference counts, so each forked worker ends up with a copy of
    it. Here the items are stored pickled, and each look-up gives a fresh copy of one.

    Args:
        items: Any picklable objects. It is read once, so it may be a generator.
    """

    __module__ = "loaderpool"
    _file: Descriptor | None = None  # on another machine it has none

    def __init__(self, items: Iterable[T_co]) -> None:
        # The file holds the messages, the offsets between them, and their count.
        try:
            file = memory_file(b"loaderpool-list", inherit=True)
            offsets = array("q", [0])
            with open(file.fd, "wb", closefd=False) as out:
                for item in items:
                    message = encode(item, f"items[{len(offsets) - 1}]").to_bytes()
                    offsets.append(offsets[-1] + out.write(message))
                out.write(bytes(-offsets[-1] % 8))
                offsets.append(len(offsets) - 1)
                out.write(offsets)
            file.fix_size(os.fstat(file.fd).st_size)
            # Pages that only one worker has mapped would show as that worker's private memory.
            self._open(file).prefault()
        except OSError as error:
            explain_limit(error)
            raise

    def _open(self, file: Descriptor) -> Mapping:
        self._file, mapping = file, Mapping(file)
        self._read_from(mapping)
        return mapping

    def _read_from(self, memory: Any) -> None:
        self._bytes = memoryview(memory).toreadonly()
        words = self._bytes.cast("q")
        self._length = words[-1]
        self._offsets = words[-self._length - 2 : -1]

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T_co: ...
    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(self._length))]
        place = operator.index(index)
        if not -self._length <= place < self._length:
            raise IndexError(f"index {place} is out of range for a SharedList of {self._length} items")
        place %= self._length
        message = self._bytes[self._offsets[place] : self._offsets[place + 1]].tobytes()
        return decode(message, len(message))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items in {len(self._bytes)} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None and self._file is not None and self._file.intact():
            return _attach, (DupFd(self._file.fd),)
        return SharedList, (list(self),)

    def __copy__(self) -> "SharedList[T_co]":
        return self

    def __deepcopy__(self, memo: object) -> "SharedList[T_co]":
        return self


def _attach(handle: Any) -> SharedList[Any]:
    shared: SharedList[Any] = SharedList.__new__(SharedList)
    shared._open(Descriptor(handle.detach(), inherit=True))
    return shared


def reduce_to_buffer(shared: SharedList[Any]) -> tuple[Any, ...]:
    """For another machine. It stays one piece of memory."""
    return _over, (pickle.PickleBuffer(shared._bytes),)


def _over(memory: Any) -> SharedList[Any]:
    shared: SharedList[Any] = SharedList.__new__(SharedList)
    shared._read_from(memory)
    return shared


def classes_of_items(shared: SharedList[Any]) -> list[type]:
    """The main module's classes that its pickled items may name, and that another machine therefore has to be sent."""

    def is_named(name: str) -> bool:
        return re.search(re.escape(name.encode()), shared._bytes) is not None

    members = list(vars(sys.modules["__main__"]).values()) if is_named("__main__") else []
    return [
        each for each in members if isinstance(each, type) and each.__module__ == "__main__" and is_named(each.__name__)
    ]
