"""Tensors on their way between processes."""

import pickle
from typing import Any

import numpy as np
import torch
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _rebuild_tensor_v2, _rebuild_tensor_v3

from loaderpool._native.leaves import is_leaf, use_torch

_SHARED_WITH_NUMPY = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
)
_CARRIED_AS_INTEGERS = "bfloat16 complex32 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


def _empty(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def describe_to_core() -> None:
    dtypes = [(getattr(torch, name), np.dtype(name), False) for name in _SHARED_WITH_NUMPY.split()]
    for name in _CARRIED_AS_INTEGERS.split():
        if dtype := getattr(torch, name, None):
            dtypes.append((dtype, np.dtype(f"i{dtype.itemsize}"), True))
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    use_torch(torch.Tensor, dtypes, torch.from_numpy, torch._C._to_dlpack, _empty, exchange)


def reduce(value: Any) -> Any:
    """Takes apart the CPU tensors that aren't leaves, so that their bytes travel as leaves.

    ForkingPickler would move each to /dev/shm and serve its descriptor from a thread.
    """
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value) if value.device.type == "cpu" else NotImplemented
    if isinstance(value, torch.TypedStorage) and value._untyped_storage.device.type == "cpu":
        return _typed_storage, (value._untyped_storage, value.dtype)
    if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
        return _storage_of, (_empty([0], torch.uint8).set_(value),)
    return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.requires_grad and not tensor.is_leaf:
        raise pickle.PicklingError("it is part of an autograd graph, which can't leave its process; detach() it")
    if type(tensor) is torch.Tensor and is_leaf(plain := _plain(tensor)):
        return _with_grad, (plain, tensor.requires_grad)
    reduced = tensor.__reduce_ex__(4)  # type: ignore[no-untyped-call]
    if reduced[0] is _rebuild_tensor_v3:  # a dtype without a storage class, whose own recipe works only in torch.load
        storage, *rest = reduced[1]
        return _rebuild_tensor_v3, (_typed_storage(storage, torch.uint8), *rest)
    # A subclass's own recipe would send the whole storage behind a small view.
    if reduced[0] is _rebuild_from_type_v2 and reduced[1][0] in (_rebuild_tensor_v2, _rebuild_tensor_v3):
        with torch._C.DisableTorchFunctionSubclass():
            plain = _plain(tensor.as_subclass(torch.Tensor))
        return _rebuild_from_type_v2, (_with_grad, type(tensor), (plain, tensor.requires_grad), reduced[1][3])
    return reduced


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.clone() if plain._is_zerotensor() else plain


def _with_grad(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.requires_grad_() if requires_grad else tensor


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
