"""Tensors that map a file. torch calls their storage shared, but keeps no descriptor by which to share it."""

import sys

import torch

from loaderpool._errors import ignoring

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
