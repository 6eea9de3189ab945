"""A dataset's memory in workers that aren't forked, much as a fork would leave it.

What is shared in the training process, as a memory map is, is mapped again. Other tensors are copied once, to a file
that each worker maps privately. torch would move them to shared memory, from under the NumPy views that they have.
"""

import importlib
import mmap
import os
from contextlib import ExitStack
from multiprocessing.reduction import DupFd
from typing import IO, Any

import numpy as np

from loaderpool._compat import Known, SharedMappings, framework, load_framework
from loaderpool._native.descriptor import Descriptor, memory_file

from .call import Call

_ALIGNMENT = 64


class TensorCopies:
    """For workers that start together."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._file: tuple[Descriptor, IO[bytes]] | None = None
        self._offsets: dict[tuple[int, int], tuple[int, memoryview]] = {}  # which keep the addresses taken

    def add(self, memory: memoryview) -> tuple[int, int]:
        """The file's descriptor, and the copy's offset in it."""
        if self._file is None:
            self._stack.callback((file := memory_file(b"loaderpool-dataset")).close)
            self._file = file, self._stack.enter_context(open(file.fd, "wb", closefd=False))  # noqa: SIM115
        (file, out), key = self._file, (_address(memory), memory.nbytes)
        if key not in self._offsets:
            out.write(bytes(-out.tell() % _ALIGNMENT))
            self._offsets[key] = out.tell(), memory
            out.write(memory)
        return file.fd, self._offsets[key][0]

    def flush(self) -> None:
        if self._file is not None:
            self._file[1].flush()

    def close(self) -> None:
        self._file, self._offsets = None, {}
        self._stack.close()


def _address(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


class SameMemory:
    """`reduce` is for one worker's pickler."""

    def __init__(self, copies: TensorCopies) -> None:
        self._copies, self._mappings = copies, SharedMappings()
        self._maps: dict[tuple[str | int, int], Call] = {}

    def reduce(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap, np.recarray):
            if _is_private(value) or not value.size or (shared := self._shared(value.ctypes.data)) is None:
                return NotImplemented
            state = {name: part for name, part in getattr(value, "__dict__", {}).items() if name != "_mmap"}
            layout = type(value), value.shape, value.dtype, value.strides, value.flags.writeable
            return _array, (*shared, *layout, state)
        if Known.ARROW_BUFFER.includes(value) and value.size and (shared := self._shared(value.address)):
            return _arrow_buffer, (*shared, value.size)
        if (memory := framework().bytes_to_send(value)) is None:
            return NotImplemented
        if (shared := self._shared(_address(memory))) is None:
            fd, offset = self._copies.add(memory)
            shared = self._map(fd, mmap.ACCESS_COPY, 0), offset
        return _storage, (*shared, memory.nbytes)

    def _shared(self, address: int) -> tuple[Call, int] | None:
        """Its file's map, and its offset in that."""
        if (mapping := self._mappings.at(address)) is None or (file := self._mappings.file_of(mapping)) is None:
            return None
        access = mmap.ACCESS_WRITE if mapping.writable else mmap.ACCESS_READ
        inode = os.stat(file).st_ino
        return self._map(file, access, inode), mapping.offset + address - mapping.start

    def _map(self, file: str | int, access: int, inode: int) -> Call:
        if (file, access) not in self._maps:
            self._maps[file, access] = Call(_open, file if isinstance(file, str) else DupFd(file), access, inode)
        return self._maps[file, access]


def _is_private(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return bool(array.flags.owndata or array.dtype.hasobject)


def _open(file: Any, access: int, inode: int) -> mmap.mmap:
    mode = "r+b" if access == mmap.ACCESS_WRITE else "rb"
    with open(file if isinstance(file, str) else file.detach(), mode, buffering=0) as opened:
        if inode and os.fstat(opened.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{file}, which the dataset maps, was replaced while the workers started")
        return mmap.mmap(opened.fileno(), 0, access=access)


def _array(
    memory: mmap.mmap, offset: int, kind: Any, shape: Any, dtype: Any, strides: Any, writable: bool, state: Any
) -> Any:
    array = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    array.flags.writeable = writable and array.flags.writeable
    if kind is np.memmap:
        vars(array).update(state, _mmap=memory)
    return array


def _storage(memory: mmap.mmap, offset: int, size: int) -> Any:
    return load_framework().storage_over(np.frombuffer(memory, np.uint8, size, offset))


def _arrow_buffer(memory: mmap.mmap, offset: int, size: int) -> Any:
    return importlib.import_module("pyarrow").py_buffer(memoryview(memory)[offset : offset + size])
