"""`Loader`'s pinning: copies into a pool of mlocked buffers.

They aren't registered with CUDA, because nothing would guard a copy that is still under way. If `ulimit -l` is too low,
the loader warns once and carries on. What is twice in a batch stays one array, and a broadcast isn't locked.
"""

import os
import resource
from typing import Any

import numpy as np

from loaderpool._errors import warn
from loaderpool._native.leaves import copy_to_region, is_leaf, overlaps
from loaderpool._native.locked import LockedPool

from .stages import Stage

_UNUSED_AGE = 64  # batches after which a free buffer is unmapped


class LockStage(Stage):
    def __init__(self) -> None:
        self._pool = LockedPool()
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LockStage, ()

    def process(self, batch: Any) -> Any:
        self._pool.tick(_UNUSED_AGE)
        return super().process(batch)

    def convert(self, part: Any) -> Any:
        if not is_leaf(part) or overlaps(part):  # a copy of a broadcast would be as large as its elements
            return NotImplemented
        copy = self._copy(part)
        if self._pool.lock_errno and not self._warned:
            self._warned = True
            warn(
                f"pin_memory: mlock failed ({os.strerror(self._pool.lock_errno)}), so some batches are in ordinary "
                f"memory. `ulimit -l` (RLIMIT_MEMLOCK) is {resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]} bytes; "
                "raise it, or start the container with `--ulimit memlock=-1`."
            )
        return copy

    def _copy(self, leaf: Any) -> Any:
        """Keeps the order of the axes in memory, where `copy_to_region` would put a leaf with gaps in C order."""
        is_array = isinstance(leaf, np.ndarray)
        strides, permute = (leaf.strides, np.transpose) if is_array else (leaf.stride(), type(leaf).permute)
        axes = sorted(range(leaf.ndim), key=lambda axis: -abs(strides[axis]))
        if axes == sorted(axes):
            return copy_to_region(leaf, self._pool.take)
        return permute(copy_to_region(permute(leaf, axes), self._pool.take), np.argsort(axes).tolist())

    def close(self) -> None:
        self._pool.close()
        self._pool = LockedPool()
