"""The `shard` option: which rank this is, and of how many."""

import os
from typing import Any

import numpy as np

from loaderpool._compat import LAUNCHERS, SRUN
from loaderpool._errors import show
from loaderpool._options import whole_number

from .feed import Feed
from .sampler_chain import SamplerChain
from .shuffle import Batches

_SPECIAL_SLURM_STEPS = 0xFFFFFFF0  # ids from here on are the batch, extern and interactive steps


def resolve_shard(value: Any, known: tuple[int, int] | None = None) -> tuple[int, int] | None:
    """`known` is what "auto" means, where a framework has said."""
    if value is None:
        return None
    try:
        rank, world_size = known or _from_launcher() if isinstance(value, str) and value == "auto" else value
    except (TypeError, ValueError):
        if isinstance(value, str) and value == "auto":
            raise
        raise ValueError(f'shard should be (rank, world_size) or "auto", but got shard={show(value)}') from None
    world_size = whole_number("shard's world_size", world_size, 1)
    return whole_number("shard's rank", rank, most=world_size - 1), world_size


def divides(value: Any) -> bool:
    """All but `shard=(0, 1)`, which says that the program divides the data itself."""
    return isinstance(value, str) or resolve_shard(value) not in (None, (0, 1))


def check_divisible(dataset: Any, indexed: bool, sampler: Any, seed: int | None) -> None:
    """For a `shard` that divides. `sampler` is the user's sampler or batch sampler, or None."""
    if not indexed and not isinstance(dataset, Feed):
        raise ValueError(
            "shard can't divide a stream, since each worker reads a copy of its own. Wrap it in a loaderpool.Feed, or "
            "divide it yourself and pass shard=(0, 1)."
        )
    samplers = SamplerChain(sampler)
    if samplers.rank is not None or any(type(each) is Batches and each._shard[1] > 1 for each in samplers):
        raise ValueError(
            "shard would divide the samples a second time, after this loader's sampler. Leave out one of the two. If "
            "Lightning added the sampler, set use_distributed_sampler=False."
        )
    is_fixed = indexed and (sampler is None or isinstance(sampler, list | tuple | range | np.ndarray))
    if seed is None and not is_fixed:
        raise ValueError("shard with a sampler, a batch_sampler or a Feed needs a seed, the same on every rank")


def _from_launcher() -> tuple[int, int]:
    for launcher in LAUNCHERS:
        names = launcher.rank, launcher.world_size
        if not all(os.environ.get(name) for name in names):
            continue
        try:
            if launcher is SRUN and not 0 <= int(os.environ.get("SLURM_STEP_ID", 0)) < _SPECIAL_SLURM_STEPS:
                continue
            return int(os.environ[launcher.rank]), int(os.environ[launcher.world_size])
        except ValueError as error:
            raise ValueError(f'shard="auto" can\'t read {" and ".join(names)}: {error}') from None
    raise ValueError(
        'shard="auto" found no launcher: this process wasn\'t started by torchrun, mpiexec or srun. '
        "Use one, or pass shard=(rank, world_size)."
    )
