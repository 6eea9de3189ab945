"""The options that both loaders have. One line here declares an option: its check, and when a change takes effect."""

import math
import multiprocessing
import numbers
import operator
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import cache, partial
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np

from loaderpool._compat import automatic_workers
from loaderpool._errors import raise_if_from_handler, show
from loaderpool._native.board import MAX_THREADS

Check = Callable[[str, Any], Any]


class Change(Enum):
    """What persistent workers do about an option that is assigned between epochs."""

    FOLLOW = auto()
    IGNORE = auto()  # as torch's do
    RESTART = auto()
    COMPARE = auto()  # it counts as a part of the dataset


def _option(
    default: Any, check: Check, change: Change = Change.FOLLOW, ours: bool = False, indexed: bool = False
) -> Any:
    """`ours` marks an option that torch lacks, and `indexed` one that a stream can't have."""
    return field(default=default, metadata={"check": check, "change": change, "ours": ours, "indexed": indexed})


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} should be an integer, but got {name}={value}")
    try:
        number = operator.index(value)
    except TypeError as error:
        raise_if_from_handler(error)
        raise _WrongType(f"{name} should be an integer, but got {name}={reprlib.repr(value)}") from None
    if number < least:
        wanted = {0: "non-negative", 1: "a positive integer value"}.get(least, f"at least {least}")
        raise ValueError(f"{name} should be {wanted}, but got {name}={number}")
    if number > most:
        raise ValueError(f"{name} should be at most {most}, but got {name}={number}")
    return number


def flag(name: str, value: Any) -> bool:
    """A string is refused, because "False" would count as true."""
    if value is None or isinstance(value, np.bool_ | numbers.Integral):
        return bool(value)
    raise _WrongType(f"{name} should be a boolean value, but got {name}={reprlib.repr(value)}")


def _seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise _WrongType(f"{name} should be a number of seconds, but got {name}={reprlib.repr(value)}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} option should be non-negative, but got {name}={value}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class _WrongType(TypeError, ValueError):
    """torch raises ValueError for some options of the wrong type and TypeError for others."""


def _or_none(least: int, most: int) -> Check:
    return lambda name, value: None if value is None else whole_number(name, value, least, most)


def _workers(name: str, value: Any) -> int:
    if isinstance(value, str) and value == "auto":
        return min(automatic_workers(), 1024)
    # torch takes a bool, and programs write `num_workers=use_workers`.
    return whole_number(f"{name} option", int(value) if isinstance(value, bool) else value, most=1024)


def _function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} should be callable, but got {name}={show(value)}")
    return value


def _context(name: str, value: Any) -> BaseContext | None:
    if value is None or isinstance(value, BaseContext):
        return value
    if not isinstance(value, str):
        raise TypeError(f"{name} option should be a context or a start method, but got {show(value)}")
    if value not in (methods := multiprocessing.get_all_start_methods()):
        raise ValueError(f"{name} option should be one of {methods}, but got {value!r}")
    return multiprocessing.get_context(value)


@dataclass(frozen=True)
class Options:
    batch_size: int | None = _option(1, _or_none(1, 2**40))
    num_workers: int = _option(0, _workers, Change.RESTART)
    collate_fn: Any = _option(None, _function, Change.COMPARE)
    pin_memory: bool = _option(False, flag)
    drop_last: bool = _option(False, flag)
    timeout: float = _option(0, _seconds)
    worker_init_fn: Any = _option(None, _function, Change.IGNORE)
    multiprocessing_context: Any = _option(None, _context, Change.IGNORE)
    prefetch_factor: int | None = _option(None, _or_none(1, 65536))
    persistent_workers: bool = _option(False, flag)
    in_order: bool = _option(True, flag)
    seed: int | None = _option(None, _or_none(-(2**63), 2**64 - 1), ours=True)
    max_restarts: int = _option(0, whole_number, ours=True, indexed=True)
    max_skips: int = _option(0, whole_number, ours=True, indexed=True)
    threads_per_worker: int = _option(1, partial(whole_number, least=1, most=MAX_THREADS), ours=True, indexed=True)
    shortcuts: bool = _option(True, flag, ours=True)
    overlap_epochs: bool = _option(False, flag, ours=True)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """The options among `given`, checked and as plain Python values."""
        options = object.__new__(cls)  # a frozen class's __init__ is slow, and this runs for every epoch
        vars(options).update(
            {
                f.name: f.default if given[f.name] is f.default else f.metadata["check"](f.name, given[f.name])
                for f in _FIELDS
            }
        )
        if options.timeout and not options.num_workers:
            raise ValueError("timeout option needs num_workers > 0: nothing can interrupt loading in the main process")
        if options.overlap_epochs and not (options.persistent_workers and options.num_workers):
            raise ValueError("overlap_epochs needs workers that outlast an epoch: set persistent_workers=True")
        return options

    @staticmethod
    def check(name: str, value: Any) -> Any:
        return next(f for f in _FIELDS if f.name == name).metadata["check"](name, value)

    @staticmethod
    @cache
    def names(**traits: Any) -> tuple[str, ...]:
        """The options that were declared with these traits."""
        return tuple(f.name for f in _FIELDS if traits.items() <= f.metadata.items())

    def in_use(self, **traits: Any) -> list[str]:
        """Those of `names` that differ from their defaults."""
        return [name for name in self.names(**traits) if getattr(self, name) != getattr(Options, name)]

    def for_running_workers(self, started_with: "Options") -> "Options | None":
        """These options as workers that are already running can have them, or None if that takes new workers."""
        if any(getattr(self, name) != getattr(started_with, name) for name in self.names(change=Change.RESTART)):
            return None
        return replace(self, **{name: getattr(started_with, name) for name in self.names(change=Change.IGNORE)})

    def followed(self) -> dict[str, Any]:
        """What running workers are sent at each epoch's start."""
        return {name: getattr(self, name) for name in self.names(change=Change.FOLLOW)}

    @property
    def prefetch(self) -> int:
        return self.prefetch_factor or 2

    @property
    def makers(self) -> int:
        """How many make batches: the workers, or else the loop itself."""
        return max(self.num_workers, 1)

    @property
    def keeps_dataset(self) -> bool:
        """Whether the next epoch reads the same copy of the dataset."""
        return self.persistent_workers or not self.num_workers


_FIELDS = fields(Options)
