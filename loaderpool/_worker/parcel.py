"""A WorkerSpec for other machines, which share no memory and no main module with the training process.

It travels as a pickle and the large buffers beside it. A machine keeps them in one file, which each of its workers maps
privately: as after a fork, they share whatever none of them writes to.
"""

import ctypes
import functools
import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderpool._batch import SharedList, by_value, classes_of_items, reduce_to_buffer
from loaderpool._compat import framework
from loaderpool._errors import add_note, warn
from loaderpool._native.descriptor import Descriptor, memory_file
from loaderpool._options import Options
from loaderpool._protocol import EpochStart, Role, WorkerSpec

from .call import Call
from .handover import explaining_pickle
from .settings import LibrarySettings

_SMALL = 4096  # a buffer up to this size stays in the pickle
_ALIGNMENT = 64
_CACHED: Any = type(functools.cache(print))
_MOST_FOLLOWED = 1 << 20  # bytes of a piece of shared memory whose changes are sent on

_ONLY_A_COPY = (
    "The dataset has writable shared memory, of which workers on a cluster get a copy when they start. Persistent ones "
    "won't see later changes to it. If there are any, use persistent_workers=False, or a shared tensor of up to 1 MiB. "
    "If not, use ordinary memory or a read-only map."
)

_followed: list[Any] = []  # in a worker, its copies of `Parcel._followed`
_pending: dict[int, bytes] = {}  # changes to them that came before the spec was opened


class Parcel:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = replace(spec, options=replace(spec.options, multiprocessing_context=None))
        self._followed: list[Any] = []  # what the user shares with the workers, such as a tensor for the epoch
        self._packed: list[bytes] = []
        self._may_go_stale = False

    def pack(self) -> list[NDArray[np.uint8]]:
        """The pickle, then views of the buffers. Only once, since it lets go of the dataset."""
        buffers: list[Any] = []
        lists: list[SharedList[Any]] = []
        spec, file = self._spec, io.BytesIO()
        del self._spec

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes <= _SMALL):
                buffers.append(buffer.raw())
            return small

        def reduce(value: Any) -> Any:
            self._may_go_stale |= isinstance(value, np.ndarray) and _is_shared(value)
            if type(value) is _CACHED and value.__module__ == "__main__":  # pickle would only name it
                return _cached, (value.__wrapped__, value.cache_parameters())
            if type(value) is np.memmap:  # NumPy sets aside only the buffer of a plain array
                return np.ndarray.view, (np.asarray(value), np.memmap)
            if isinstance(value, SharedList):
                lists.append(value)
                return reduce_to_buffer(value)
            return framework().reduce_to_buffer(value, self._follow)

        with explaining_pickle(spec, lambda out: by_value.make_remote_pickler(out, reduce), "a cluster"):
            pickler = by_value.make_remote_pickler(file, reduce, set_aside)
            pickler.dump(LibrarySettings())
            pickler.dump(spec)
            pickler.dump([classes_of_items(each) for each in lists])
            pickler.dump(self._followed)
            pickler.dump(pickler.sent)
        self._packed = self._contents()
        if self._may_go_stale and spec.options.persistent_workers:
            warn(_ONLY_A_COPY)
        return [np.frombuffer(piece, np.uint8) for piece in (file.getbuffer(), *buffers)]

    def _follow(self, memory: Any) -> None:
        if framework().bytes_of(memory).nbytes <= _MOST_FOLLOWED:
            self._followed.append(memory)
        else:
            self._may_go_stale = True

    def _contents(self) -> list[bytes]:
        return [bytes(framework().bytes_of(memory)) for memory in self._followed]

    def pack_start(self, start: EpochStart) -> bytes:
        """The body of a BEGIN message, which also brings the worker's copies of shared memory up to date."""
        changes = {n: now for n, (now, then) in enumerate(zip(self._contents(), self._packed)) if now != then}
        for number in changes:
            self._packed[number] = b""  # so that it is sent from now on, even if it changes back
        return pickle.dumps(Call(_catch_up, changes, start))


def _is_shared(array: NDArray[Any]) -> bool:
    """Whether local workers would see what the loop writes to it."""
    if not array.flags.writeable:
        return False
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        if getattr(owner, "mode", None) == "c":
            return False
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap | ctypes.Array) or (framework().is_tensor(owner) and owner.is_shared())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _catch_up(changes: dict[int, bytes], start: EpochStart | None) -> EpochStart | None:
    _pending.update(changes)
    while _followed and _pending:
        number, contents = _pending.popitem()
        framework().bytes_of(_followed[number])[:] = contents
    return start


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(accumulate(((size + _ALIGNMENT - 1) & -_ALIGNMENT for size in sizes), initial=0))


def store(pieces: Sequence[NDArray[np.uint8]]) -> Descriptor:
    """A machine's file of what `pack` gave."""
    file = memory_file(b"loaderpool-dataset")
    with open(file.fd, "wb", closefd=False) as out:
        for offset, piece in zip(_offsets([piece.size for piece in pieces]), pieces):
            out.seek(offset)
            out.write(piece.data)
    file.fix_size(os.fstat(file.fd).st_size)
    return file


@dataclass(frozen=True)
class StoredSpec(WorkerSpec):
    """Stands for the spec in a process that starts a worker and needs none of the user's modules itself."""

    @classmethod
    def of(cls, worker: int, role: Role, file: Descriptor, sizes: Sequence[int]) -> "StoredSpec":
        return cls(worker, role, (file, sizes), Options(), False, False)

    def __reduce__(self) -> tuple[Callable[..., WorkerSpec], tuple[Any, ...]]:
        file, sizes = self.dataset
        return _open, (self.id, self.role, DupFd(file.fd), sizes)


def _open(worker: int, role: Role, handle: Any, sizes: Sequence[int]) -> WorkerSpec:
    with open(handle.detach(), "rb") as file:
        memory: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    buffers = [memoryview(memory)[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes)]
    unpickler = pickle.Unpickler(memory, buffers=buffers[1:])
    unpickler.load().apply()
    try:
        spec: WorkerSpec = unpickler.load()
        _, _followed[:], sent = (unpickler.load() for _ in range(3))
    except Exception as error:
        add_note(
            error,
            "A worker couldn't unpickle the dataset, collate_fn or worker_init_fn. Every node needs the modules and "
            'files that they use: install them there, or pass runtime_env={"working_dir": "."} to ray.init.',
        )
        raise
    by_value.accept(sent)
    for each in sent.values():  # for the pickles that name them, such as a SharedList's items
        if each.__module__ == "__main__":
            setattr(sys.modules["__main__"], each.__qualname__, each)
    _catch_up({}, None)
    return replace(spec, id=worker, role=role)
