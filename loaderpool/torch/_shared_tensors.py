"""Tensors that the user put in shared memory before the workers started. They arrive as that memory, as in torch."""

import os
import re
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing
from torch.multiprocessing.reductions import reduce_storage

from loaderpool._errors import ignoring
from loaderpool._native.leaves import watch_shared

from . import _mapped_tensors, _private

_FileId = tuple[int, int] | str  # a device and inode or, under the file_system strategy, a name

_inherited: dict[_FileId, int] | None = None  # in a worker: the main process's files, with its descriptors
_mapped: weakref.WeakValueDictionary[_FileId, torch.UntypedStorage] = weakref.WeakValueDictionary()


def _identify(file: int | str) -> _FileId:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def shared_files() -> dict[_FileId, int]:
    found: dict[_FileId, int] = {}
    if torch.multiprocessing.get_sharing_strategy() == "file_system":  # type: ignore[no-untyped-call]
        found = dict.fromkeys(
            re.findall(r"/dev/shm(/torch_\S+)", Path("/proc/self/maps").read_text(errors="replace")), -1
        )
    for name in os.listdir("/proc/self/fd"):
        with ignoring(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/dev/shm/torch_"):
                found[_identify(int(name))] = int(name)
    return found


def _file_of(storage: torch.UntypedStorage) -> _FileId:
    with ignoring(RuntimeError):  # it has a name and no descriptor
        return _identify(_private.shared_fd(storage))
    return str(_private.shared_name(storage)[1].decode())


def was_shared_by_user(storage: Any) -> bool:
    """In a worker, that means before it started: what it shares itself may be a buffer that it reuses."""
    if not storage.is_shared() or _mapped_tensors.maps_a_file(storage):
        return False
    return _inherited is None or _file_of(storage) in _inherited


def inherit(files: dict[_FileId, int]) -> None:
    global _inherited
    _inherited = files
    watch_shared((lambda tensor: is_inherited(tensor.untyped_storage())) if files else None)


def is_inherited(storage: Any) -> bool:
    return _inherited is not None and was_shared_by_user(storage)


def reduce(storage: torch.UntypedStorage) -> Any:
    """For an inherited storage. Without a descriptor in the message, nothing depends on the worker's being alive."""
    if isinstance(file := _file_of(storage), str) or _inherited is None:
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    places = f"/proc/self/fd/{_inherited[file]}", f"/proc/{os.getpid()}/fd/{_private.shared_fd(storage)}"
    return _reopen, (file, places, storage.nbytes())


def _reopen(file: _FileId, places: tuple[str, ...], size: int) -> torch.UntypedStorage:
    if (known := _mapped.get(file)) is not None:
        return known
    for place in places:  # the worker's is for when this process has since let go of the tensor
        with ignoring(OSError):
            if _identify(place) == file:
                with open(place, "r+b", buffering=0) as opened:
                    storage: torch.UntypedStorage = _private.storage_from_fd(opened.fileno(), size)
                _mapped[file] = storage
                return storage
    raise RuntimeError("A batch refers to a tensor in shared memory that no longer exists. Keep a reference to it.")
