"""torch's default collation, for the fields that the native stacker leaves to it."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_convert

from loaderpool._compat import is_defined_as

from . import _private

# The functions that torch ships in `default_collate_fn_map`, by name.
_SHIPPED = {
    torch.Tensor: "collate_tensor_fn",
    np.ndarray: "collate_numpy_array_fn",
    (np.bool_, np.number, np.object_): "collate_numpy_scalar_fn",
    float: "collate_float_fn",
    int: "collate_int_fn",
    str: "collate_str_fn",
    bytes: "collate_str_fn",
}
_UNCONVERTED = torch.Tensor, int, float, str, bool, bytes, type(None)


def stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """The same result in any process."""
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        refused: torch.Tensor = _private.collate_tensor(batch)
        return refused
    return torch.stack(list(batch)).contiguous()


def _stack_like_stock_worker(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """torch's workers stack into a tensor of the first sample's dtype. So do we, if that changes no value."""
    stacked, dtype = stack(batch), batch[0].dtype
    if stacked.dtype == dtype or not torch.can_cast(stacked.dtype, dtype):
        return stacked
    narrow = stacked.to(dtype)
    return narrow if ((narrow.to(stacked.dtype) == stacked) | stacked.isnan()).all() else stacked


def as_plain(tensor: Any) -> Any:
    """What v2's transforms give for an image stacks to a plain tensor, unless the program has asked otherwise."""
    if type(tensor) is torch.Tensor:
        return tensor
    is_image = type(tensor) is getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    return tensor.as_subclass(torch.Tensor) if is_image and not _private.keeps_tv_tensors() else None


def stack_widely(values: Sequence[Any]) -> torch.Tensor:
    tensors = [each if isinstance(each, torch.Tensor) else torch.from_numpy(np.array(each)) for each in values]
    return stack([each.to(torch.float64) for each in tensors])


def convert(sample: Any) -> Any:
    """`default_convert`, without its slow questions about the commonest types."""
    kind = type(sample)
    if kind is tuple or kind is list:
        return [part if type(part) in _UNCONVERTED else convert(part) for part in sample]
    if kind is dict:
        return {key: part if type(part) in _UNCONVERTED else convert(part) for key, part in sample.items()}
    return sample if kind in _UNCONVERTED else default_convert(sample)  # type: ignore[no-untyped-call]


def _is_usual(key: Any) -> bool:
    """Whether the entry for `key` is torch's own, or ours in its place."""
    entry = _private.collate_fn_map.get(key)
    if key is torch.Tensor and entry in (stack, _stack_like_stock_worker):
        return True
    return key in _SHIPPED and is_defined_as(entry, _private.collate.__module__, _SHIPPED[key])


def keep_out_of_dev_shm(like_stock: bool) -> None:
    """In a worker, torch stacks into /dev/shm, which is often tiny, and we would only copy it out again."""
    if _is_usual(torch.Tensor):
        _private.collate_fn_map[torch.Tensor] = _stack_like_stock_worker if like_stock else stack


def collate_contiguous(batch: Sequence[Any]) -> Any:
    ours = {torch.Tensor: stack} if _is_usual(torch.Tensor) else {}
    return _private.collate(batch, collate_fn_map=_private.collate_fn_map | ours)


_examined: tuple[dict[Any, Any], tuple[Any, ...]] = ({}, (object,))


def customised_types() -> tuple[Any, ...]:
    """The types whose entries in `default_collate_fn_map` were added, changed or removed."""
    global _examined
    if _examined[0] != (entries := _private.collate_fn_map):
        changed = [key for key in {**_SHIPPED, **entries} if not _is_usual(key)]
        # torch turns arrays into tensors, and then looks those up.
        _examined = dict(entries), (*changed, np.ndarray) if torch.Tensor in changed else tuple(changed)
    return _examined[1]
