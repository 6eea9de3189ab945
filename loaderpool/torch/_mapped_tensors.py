"""Tensors that map a file. torch calls their storage shared, but keeps no descriptor by which to share it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from loaderpool._common import cpython, ignoring

from . import _private


def maps_a_file(storage: torch.UntypedStorage) -> bool:
    with ignoring(RuntimeError):  # it has no place for a descriptor
        return bool(storage.is_shared() and _private.shared_fd(storage) < 0)
    return False


def maps_a_nameless_file(tensor: torch.Tensor) -> bool:
    """Whether it is one of tensordict's that can be pickled only for a process on this machine."""
    if type(tensor) is not getattr(sys.modules.get("tensordict"), "MemoryMappedTensor", None):
        return False
    with ignoring(RuntimeError):
        return getattr(tensor, "filename", None) is None
    return True


@contextlib.contextmanager
def made_picklable() -> Iterator[None]:
    """For a spawned worker. torch's reducer would pass it the descriptor -1."""
    theirs = cpython.FORKING_REDUCERS[torch.UntypedStorage]

    def reduce(storage: torch.UntypedStorage) -> Any:
        if not (storage.device.type == "cpu" and maps_a_file(storage)):
            return theirs(storage)
        if (path := _shared_path(storage)) is not None:
            return _map, (path, storage.nbytes())
        return _same, (storage.clone(),)  # type: ignore[no-untyped-call]

    cpython.FORKING_REDUCERS[torch.UntypedStorage] = reduce
    try:
        yield
    finally:
        cpython.FORKING_REDUCERS[torch.UntypedStorage] = theirs


def _shared_path(storage: torch.UntypedStorage) -> str | None:
    """None if the map is copy-on-write or its file is gone. Its `filename` may be relative, or stale."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, *_, path = line.split(maxsplit=5)
        if int(addresses.partition(b"-")[0], 16) == storage.data_ptr():
            return os.fsdecode(path) if permissions.endswith(b"s") and os.path.isfile(path) else None
    return None


def _map(path: str, size: int) -> Any:
    os.stat(path)  # torch would create a file that has gone, and fill it with zeros
    return torch.UntypedStorage.from_file(path, True, size)


def _same(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage
