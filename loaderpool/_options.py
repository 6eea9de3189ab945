"""Checking a loader's options, alone and together."""

import multiprocessing
import os
from collections.abc import Mapping
from multiprocessing.context import BaseContext
from typing import Any

from loaderpool._checks import flag, seconds, whole_number
from loaderpool._messages import show
from loaderpool._native.board import MAX_THREADS
from loaderpool._protocol import Kind

MAX_WORKERS = 1024
MAX_PREFETCH = 65536

# The variables of torchrun, Open MPI, MPICH and SLURM. An inner launcher comes before one that may have started it.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    # SLURM_NTASKS is also set in the batch script, where just one process runs. This one is set only by srun.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_SPECIAL_SLURM_STEPS = 0xFFFFFFF0  # ids from here on are the batch, extern and interactive steps


def clean(kind: Kind, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that both loaders have, as plain Python values."""
    given = dict(options)
    for name in "pin_memory", "drop_last", "persistent_workers", "in_order":
        given[name] = flag(name, given[name])
    for name in "max_restarts", "max_skips":
        given[name] = whole_number(name, given[name])
    if isinstance(given["num_workers"], bool):  # torch takes it, and programs write `num_workers=use_workers`
        given["num_workers"] = int(given["num_workers"])
    given["num_workers"] = whole_number("num_workers option", given["num_workers"], most=MAX_WORKERS)
    given["threads_per_worker"] = whole_number("threads_per_worker", given["threads_per_worker"], 1, MAX_THREADS)
    given["timeout"] = seconds("timeout", given["timeout"])
    for name, least, most in (
        ("batch_size", 1, 2**40),
        ("prefetch_factor", 1, MAX_PREFETCH),
        ("seed", -(2**63), 2**64 - 1),
    ):
        if given[name] is not None:
            given[name] = whole_number(name, given[name], least, most)
    for name in "collate_fn", "worker_init_fn":
        if given[name] is not None and not callable(given[name]):
            raise TypeError(f"{name} should be callable, but got {name}={show(given[name])}")
    if given["timeout"] and not given["num_workers"]:
        raise ValueError("timeout option needs num_workers > 0: nothing can interrupt loading in the main process")
    if kind is Kind.STREAM:
        for name in "max_restarts", "max_skips":
            if given[name]:
                raise ValueError(
                    f"{name} needs a map-style dataset or a Feed: a stream can't be asked for the same items again"
                )
        if given["threads_per_worker"] > 1:
            raise ValueError("threads_per_worker needs a map-style dataset or a Feed: a stream is read in order")
    return given


def check_order(kind: Kind, shuffle: bool, sampler: Any, batch_sampler: Any, batch_size: Any, drop_last: bool) -> None:
    for name, value in ("shuffle", shuffle or None), ("sampler", sampler), ("batch_sampler", batch_sampler):
        if value is not None and kind is not Kind.MAP:
            raise ValueError(
                f"{name} option needs a map-style dataset, with __getitem__ and __len__, not a {kind.value}"
            )
        if (
            value is not None
            and name != "shuffle"
            and not (hasattr(value, "__iter__") or hasattr(value, "__getitem__"))
        ):
            raise TypeError(f"{name} should be iterable, but got {name}={show(value)}")
    if sampler is not None and shuffle:
        raise ValueError("sampler option is mutually exclusive with shuffle")
    if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
        raise ValueError("batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last")
    if batch_size is None and drop_last:
        raise ValueError("batch_size=None option disables auto-batching and is mutually exclusive with drop_last")


def check_workers(options: Mapping[str, Any]) -> None:
    if options["num_workers"]:
        return
    for name in "prefetch_factor", "persistent_workers", "multiprocessing_context":
        if options[name]:
            raise ValueError(f"{name} option needs num_workers > 0")


def context(value: Any) -> BaseContext | None:
    if value is None or isinstance(value, BaseContext):
        return value
    if not isinstance(value, str):
        raise TypeError(f"multiprocessing_context option should be a context or a start method, but got {show(value)}")
    if value not in multiprocessing.get_all_start_methods():
        raise ValueError(
            f"multiprocessing_context option should be one of {multiprocessing.get_all_start_methods()}, but got "
            f"{value!r}"
        )
    return multiprocessing.get_context(value)


def shard(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    try:
        rank, world_size = _from_launcher() if isinstance(value, str) and value == "auto" else value
    except (TypeError, ValueError):
        if isinstance(value, str) and value == "auto":
            raise
        raise ValueError(f'shard should be (rank, world_size) or "auto", but got shard={show(value)}') from None
    world_size = whole_number("shard's world_size", world_size, 1)
    return whole_number("shard's rank", rank, most=world_size - 1), world_size


def _from_launcher() -> tuple[int, int]:
    for names in _LAUNCHERS:
        if not all(os.environ.get(name) for name in names):
            continue
        try:
            if names[0] == "SLURM_PROCID" and not 0 <= int(os.environ.get("SLURM_STEP_ID", 0)) < _SPECIAL_SLURM_STEPS:
                continue
            return int(os.environ[names[0]]), int(os.environ[names[1]])
        except ValueError as error:
            raise ValueError(f'shard="auto" can\'t read {" and ".join(names)}: {error}') from None
    raise ValueError(
        'shard="auto" found no launcher: this process wasn\'t started by torchrun, mpiexec or srun. '
        "Use one, or pass shard=(rank, world_size)."
    )
