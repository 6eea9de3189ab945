"""`Loader`'s pinning: copies into a pool of mlocked buffers."""

import os
import resource
from typing import Any

from loaderpool._common import warn
from loaderpool._native.leaves import copy_to_region, is_leaf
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
        if not is_leaf(part):
            return NotImplemented
        copy = copy_to_region(part, self._pool.take)
        if self._pool.lock_errno and not self._warned:
            self._warned = True
            warn(
                f"pin_memory: mlock failed ({os.strerror(self._pool.lock_errno)}), so some batches are in ordinary "
                f"memory. `ulimit -l` (RLIMIT_MEMLOCK) is {resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]} bytes; "
                "raise it, or start the container with `--ulimit memlock=-1`."
            )
        return copy

    def close(self) -> None:
        self._pool.close()
        self._pool = LockedPool()
