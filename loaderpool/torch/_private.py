"""Every private name of torch's that we use. Each is looked up when it is needed, and a test checks that all exist."""

import ctypes
import functools
import inspect
import pkgutil
import sys
from types import CodeType, FrameType
from typing import Any

import torch

NAMES = {
    "BaseDataLoaderIter": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "profiler_enabled": "torch._C._autograd:_profiler_enabled",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "worker": "torch.utils.data._utils.worker",
    "collate": "torch.utils.data._utils.collate:collate",
    "collate_tensor": "torch.utils.data._utils.collate:collate_tensor_fn",
    "collate_fn_map": "torch.utils.data._utils.collate:default_collate_fn_map",
    "rebuild_from_type": "torch._tensor:_rebuild_from_type_v2",
    "rebuild_tensor_v2": "torch._utils:_rebuild_tensor_v2",
    "rebuild_tensor_v3": "torch._utils:_rebuild_tensor_v3",
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "is_zerotensor": "torch:Tensor._is_zerotensor",
    "shared_fd": "torch:UntypedStorage._get_shared_fd",
    "shared_name": "torch:UntypedStorage._share_filename_cpu_",
    "storage_from_fd": "torch:UntypedStorage._new_shared_fd_cpu",
}
HOOKS = "_forward_hooks", "_forward_pre_hooks"  # attributes of a module
PYTREE = "torch.utils._pytree"  # whose functions torchvision imports
MODULE_CALLEE = "_call_impl"  # the method that a module's `__call__` calls


class Missing(AttributeError):
    pass


def is_starting_iterator(frame: FrameType) -> bool:
    """Whether it is the constructor of one of torch's own iterators."""
    return frame.f_code is _iterator_constructor()


@functools.cache
def _iterator_constructor() -> CodeType | None:
    kind = getattr(sys.modules[__name__], "BaseDataLoaderIter", None)
    return None if kind is None else inspect.unwrap(kind.__init__).__code__


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The public ways between the two kinds of storage warn."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def holders(tensor: Any) -> tuple[Any, ...]:
    """Counts of what refers to its memory, in Python and in C++. Those of a new tensor vary by version."""
    storage, base = tensor.untyped_storage(), tensor._base
    counts = tensor._use_count(), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
    # Storage that can't be resized is someone else's, such as NumPy's.
    return *counts, storage.resizable(), base is not None and (base._use_count(), sys.getrefcount(base))


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold its memory."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.jagged:
        parts = tensor.offsets(), tensor.lengths(), tensor.values()  # type: ignore[attr-defined]
        return [part for part in parts if part is not None]
    return [tensor.values() if tensor.is_nested else tensor]


def memory_of(generator: torch.Generator) -> memoryview:
    """The start of a CPU generator's C++ object, which has its position and is more than twice as long."""
    return memoryview((ctypes.c_char * 1024).from_address(generator._cdata)).cast("B")  # type: ignore[attr-defined]


def hooks(step: Any) -> bool:
    """Whether calling it runs a forward hook, if it is a module."""
    everywhere = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return isinstance(step, torch.nn.Module) and any((*(getattr(step, name) for name in HOOKS), *everywhere))


def keeps_tv_tensors() -> bool:
    """Whether torchvision's `set_return_type("TVTensor")` holds. In doubt it does."""
    return getattr(sys.modules.get("torchvision.tv_tensors._torch_function_helpers"), "_TORCHFUNCTION_SUBCLASS", True)


def log_ratio(crop: Any) -> Any:
    """torchvision's v2 works this out once, and ignores a later change of `ratio`."""
    return crop._log_ratio


def fill(crop: Any) -> Any:
    """Likewise. Raises if there is one for each type of input."""
    if list(crop._fill) != ["others"]:
        raise KeyError("others")
    return crop._fill["others"]


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError):
        raise Missing(
            f"This torch has no {NAMES[name]}, which loaderpool needs for this. Upgrade loaderpool."
        ) from None
    return found
