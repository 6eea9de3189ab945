"""Tensors on their way between processes."""

import ctypes
import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderpool._errors import ignoring
from loaderpool._native.leaves import is_leaf, overlaps, use_torch

from . import _mapped_tensors, _private, _shared_tensors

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
    use_torch(
        torch.Tensor, dtypes, torch.from_numpy, vars(torch)["to_dlpack"], torch.empty, torch.device("cpu"), exchange
    )


def reduce(value: Any) -> Any:
    """Takes apart the CPU tensors that aren't leaves, so that their bytes travel as leaves.

    ForkingPickler would move each to /dev/shm and serve its descriptor from a thread.
    """
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value) if value.device.type == "cpu" else NotImplemented
    if isinstance(value, torch.TypedStorage) and _private.untyped(value).device.type == "cpu":
        return _private.typed, (_private.untyped(value), value.dtype)
    if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
        if _shared_tensors.is_inherited(value):
            return _shared_tensors.reduce(value)
        return _storage_of, (_empty([0], torch.uint8).set_(value),)
    return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.requires_grad and not tensor.is_leaf:
        raise pickle.PicklingError("it is part of an autograd graph, which can't leave its process; detach() it")
    if type(tensor) is torch.Tensor and is_leaf(plain := _plain(tensor)):
        return _reduce_plain(plain, tensor.requires_grad)
    reduced = _own_recipe(tensor)
    # A subclass's own recipe would send the whole storage behind a small view.
    if reduced[0] is _private.rebuild_from_type and reduced[1][0] in (
        _private.rebuild_tensor_v2,
        _private.rebuild_tensor_v3,
    ):
        with _private.DisableTorchFunctionSubclass():
            plain = _plain(tensor.as_subclass(torch.Tensor))
        return _private.rebuild_from_type, (_with_grad, type(tensor), (plain, tensor.requires_grad), reduced[1][3])
    return reduced


def _own_recipe(tensor: torch.Tensor) -> Any:
    reduced = tensor.__reduce_ex__(4)  # type: ignore[no-untyped-call]
    if reduced[0] is not _private.rebuild_tensor_v3:
        return reduced
    storage, *rest = reduced[1]  # of a dtype without a storage class, whose recipe works only in torch.load
    return _private.rebuild_tensor_v3, (_private.typed(storage, torch.uint8), *rest)


def reduce_to_buffer(value: Any, on_shared: Callable[[Any], None]) -> Any:
    """Each storage travels once, however many views it has. Plain pickle would copy it for each."""
    if isinstance(value, torch.Tensor):
        if _mapped_tensors.maps_a_nameless_file(value):
            on_shared(value.untyped_storage())
            return _own_recipe(value.as_subclass(torch.Tensor))
        return _own_recipe(value) if value.device.type == "cpu" else NotImplemented
    if not (isinstance(value, torch.UntypedStorage) and value.device.type == "cpu" and value.nbytes()):
        return reduce(value)
    if _shared_tensors.was_shared_by_user(value) or value.filename is not None:  # only a shared map has the name
        on_shared(value)
    return _storage_over, (pickle.PickleBuffer(bytes_of(value)),)


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    # Going through NumPy would mark the user's storage as one that can't be resized.
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return memoryview(memory).cast("B")


def has_plain_memory(value: Any) -> bool:
    # A subclass that only wraps others has none, nor has a lazy module's parameter.
    with ignoring(RuntimeError, NotImplementedError, ValueError):
        is_dense = issubclass(type(value), torch.Tensor) and value.is_cpu and value.layout is torch.strided
        return is_dense and not value.is_nested and bool(value.untyped_storage().data_ptr())
    return False


def elements_of(tensor: torch.Tensor) -> Any:
    size, memory = tensor.element_size(), bytes_of(tensor.untyped_storage())
    strides = [size * step for step in tensor.stride()]
    return np.ndarray(tensor.shape, f"V{size}", memory, int(size * tensor.storage_offset()), strides)


def bytes_to_send(value: Any) -> memoryview | None:
    if not (isinstance(value, torch.UntypedStorage) and value.device.type == "cpu" and value.nbytes()):
        return None
    return None if _shared_tensors.was_shared_by_user(value) else bytes_of(value)


def storage_over(array: Any) -> torch.UntypedStorage:
    """torch would warn of a file that is mapped for reading only, though it has said so in the training process."""
    memory: Any = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
    memory.owner = array
    return _storage_over(memory)


def _storage_over(memory: Any) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _reduce_plain(tensor: torch.Tensor, requires_grad: bool) -> Any:
    layout = tensor.shape, tensor.stride()
    if _shared_tensors.is_inherited(storage := tensor.untyped_storage()):
        return _view_of, (storage, tensor.dtype, tensor.storage_offset(), *layout, requires_grad)
    if overlaps(tensor):
        return _spread, (_memory_under(tensor), *layout, requires_grad)
    return _with_grad, (tensor, requires_grad)


def _memory_under(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))], [1])


def _spread(memory: torch.Tensor, shape: Any, strides: Any, requires_grad: bool = False) -> torch.Tensor:
    return _with_grad(memory.as_strided(shape, strides).detach(), requires_grad)


def _view_of(storage: Any, dtype: torch.dtype, offset: int, shape: Any, strides: Any, grad: bool) -> torch.Tensor:
    return _with_grad(_empty([0], dtype).set_(storage, offset, shape, strides), grad)


@functools.cache
def _holders_of_new_tensors() -> tuple[Any, ...]:
    with torch.inference_mode(False), ignoring(AttributeError):
        return _private.holders(_empty([2], torch.uint8)), _private.holders(_empty([2], torch.uint8).view(1, 2))
    return ()


def is_private(tensor: torch.Tensor) -> bool:
    return bool(new := _holders_of_new_tensors()) and _private.holders(tensor) in new


def clone(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose memory is smaller than its elements keeps its strides."""
    copy = _spread(_memory_under(tensor).clone(), tensor.shape, tensor.stride()) if overlaps(tensor) else tensor.clone()
    vars(copy).update(vars(tensor))
    return copy


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.clone() if _private.is_zerotensor(plain) else plain


def _with_grad(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.requires_grad_() if requires_grad else tensor


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()
