"""torch's default collation, for the fields that the native stacker leaves to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as _stock

_MAP: dict[Any, Any] = _stock.default_collate_fn_map
_SHIPPED = {
    torch.Tensor: _stock.collate_tensor_fn,
    np.ndarray: _stock.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): _stock.collate_numpy_scalar_fn,
    float: _stock.collate_float_fn,
    int: _stock.collate_int_fn,
    str: _stock.collate_str_fn,
    bytes: _stock.collate_str_fn,
}


def stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """The same result in any process."""
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        refused: torch.Tensor = _stock.collate_tensor_fn(batch)
        return refused
    return torch.stack(list(batch)).contiguous()


def _stack_like_stock_worker(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """torch's workers stack into a tensor of the first sample's dtype."""
    stacked, dtype = stack(batch), batch[0].dtype
    return stacked.to(dtype) if torch.can_cast(stacked.dtype, dtype) else stacked


_OURS = (_stock.collate_tensor_fn, stack, _stack_like_stock_worker)


def keep_out_of_dev_shm(like_stock: bool) -> None:
    """In a worker, torch stacks into /dev/shm, which is often tiny, and we would only copy it out again."""
    if _MAP.get(torch.Tensor) in _OURS:
        _MAP[torch.Tensor] = _stack_like_stock_worker if like_stock else stack


def collate_contiguous(batch: Sequence[Any]) -> Any:
    entries = {**_MAP, torch.Tensor: stack} if _MAP.get(torch.Tensor) in _OURS else _MAP
    return _stock.collate(batch, collate_fn_map=entries)


_examined: tuple[dict[Any, Any], tuple[Any, ...]] = ({}, (object,))


def customised_types() -> tuple[Any, ...]:
    """The types whose entries in `default_collate_fn_map` were added, changed or removed."""
    global _examined
    if _examined[0] != _MAP:
        changed = [key for key in {**_SHIPPED, **_MAP} if _MAP.get(key) is not _SHIPPED.get(key)]
        if torch.Tensor in changed and _MAP.get(torch.Tensor) in _OURS:
            changed.remove(torch.Tensor)
        # torch turns arrays into tensors, and then looks those up.
        _examined = dict(_MAP), (*changed, np.ndarray) if torch.Tensor in changed else tuple(changed)
    return _examined[1]
