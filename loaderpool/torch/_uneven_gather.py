"""Gathering the ranks' results for metrics when `max_skips` has shortened some rank's batch.

Accelerate takes every batch to be whole: its collectives need equal shapes, and it cuts the repeated samples off the
last batch by their position. So the gaps are filled before its gather, and the filling is taken out afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from loaderpool._objects import tree


def gather_kept(gather: Callable[[Any], Any], data: Any, kept: Sequence[bool], as_objects: bool) -> Any:
    """What `gather` gives, without the rows of the samples that any rank left out. `kept` is for this rank's batch."""
    from accelerate.utils import gather_object, recursively_apply

    as_objects = as_objects or not _is_all_tensors(data)

    def each_part(function: Callable[[Any], Any], value: Any) -> Any:
        return function(value) if as_objects else recursively_apply(function, value)

    verdicts: list[bool] = []
    each_part(lambda part: verdicts.append(_has_a_row_for_each_sample(part, kept)), data)
    shares = gather_object([(kept, verdicts)])
    everyones = [is_kept for theirs, _ in shares for is_kept in theirs]
    if all(everyones):
        return gather(data)
    by_sample = [all(votes) for votes in zip(*(theirs for _, theirs in shares))]
    to_fill, to_clear = iter(by_sample), iter(by_sample)

    def fill(part: Any) -> Any:
        is_short = next(to_fill) and len(part) < len(kept)
        return _take(part, [max(count - 1, 0) for count in accumulate(map(int, kept))]) if is_short else part

    def clear(part: Any) -> Any:
        is_filled = next(to_clear) and len(part) <= len(everyones)
        return _take(part, [row for row in range(len(part)) if everyones[row]]) if is_filled else part

    return each_part(clear, gather(each_part(fill, data)))


def _is_all_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return all(_is_all_tensors(part) for _, part in tree.children(value))
    return isinstance(value, torch.Tensor)


def _has_a_row_for_each_sample(part: Any, kept: Sequence[bool]) -> bool:
    """Or it is one number, repeated for a whole batch, which is how Trainer weighs a loss."""
    if not isinstance(part, list | tuple | np.ndarray | torch.Tensor) or getattr(part, "ndim", 1) == 0:
        return False
    if len(part) == sum(kept):
        return True
    return isinstance(part, torch.Tensor) and len(part) >= len(kept) and bool(((part == part[0]) | part.isnan()).all())


def _take(part: Any, rows: list[int]) -> Any:
    return [part[row] for row in rows] if isinstance(part, list | tuple) else part[rows]
