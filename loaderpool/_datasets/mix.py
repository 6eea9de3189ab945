"""`Mix`: several datasets in proportion."""

import operator
import threading
from collections.abc import Mapping, Sequence, ValuesView
from ctypes import c_int64
from itertools import zip_longest
from typing import Any

from loaderpool._marks import stateful
from loaderpool._native.mixing import Schedule
from loaderpool._options import whole_number
from loaderpool._random import generators

from .checks import by_position
from .weights import phases_of

Recipe = dict[str, Any]  # all that decides a mixture's draws, as a state keeps it


class _Telling(threading.local):
    is_under_way = False


_telling = _Telling()


def tell_dataset(dataset: Any, epoch: int) -> None:
    """A loader's own call of `set_epoch`, which no Mix that it reaches is to take for the user's."""
    try:
        _telling.is_under_way = True
        stateful.tell_epoch(dataset, epoch)
    finally:
        _telling.is_under_way = False


class Mix:
    """A dataset of `size` draws an epoch from several others, in exact proportion and in constant memory.

    Each source goes through shuffled laps of its own, so none of its samples comes again before all have come, across
    epochs too. It orders itself, so `shuffle=True` changes nothing, and it follows the epoch of loaderpool's loaders.

    Args:
        datasets: A list of map-style datasets. One that is itself a `Mix` keeps its own order.
        weights: A number for each dataset, with any sum. For phases, a dict from each phase's first draw to such a
            list. Draws count on from epoch to epoch. A saved state loads as long as the phases that it has reached
            are the same.
        size: Draws in an epoch.
        seed: Decides the laps' orders.
    """

    __module__ = "loaderpool"

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float] | Mapping[int, Sequence[float]],
        size: int,
        *,
        seed: int = 0,
    ) -> None:
        if not (isinstance(datasets, list | tuple | ValuesView) or hasattr(datasets, "__next__")):
            raise TypeError(f"datasets should be a list of datasets, but is a {type(datasets).__name__}")
        self.datasets = tuple(_source(f"datasets[{number}]", each) for number, each in enumerate(datasets))
        self._lengths = lengths = list(map(len, self.datasets))
        self._size, seed = whole_number("size", size, 1), whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64
        phases, self._inner = phases_of(weights, lengths), [as_mix(each) for each in self.datasets]
        self._schedule = Schedule(phases, [0 if mix else length for mix, length in zip(self._inner, lengths)], seed)
        self._recipe: Recipe = {
            "seed": seed,
            "size": self._size,
            "sources": [mix._recipe if mix else length for mix, length in zip(self._inner, lengths)],
            "phases": [[first, shares] for first, shares in phases],
        }
        # In a ctypes number, where persistent workers aren't replaced for a change that they follow anyway.
        self._epoch = c_int64()
        self._asked = 0, 0  # how often the user has set an epoch, and which

    @property
    def epoch(self) -> int:
        return self._epoch.value

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if ((epoch := whole_number("epoch", epoch)) + 1) * self._size >= 2**63:
            raise ValueError(f"Epoch {epoch} of {self._size} draws is past a Mix's limit of 2**63 draws in all")
        for number, (dataset, length) in enumerate(zip(self.datasets, self._lengths, strict=True)):
            if len(dataset) != length:
                raise ValueError(f"datasets[{number}] had {length} samples, and has {len(dataset)}. Make a new Mix")
        self._epoch.value = epoch
        if not _telling.is_under_way:
            self._asked = self._asked[0] + 1, epoch

    def set_epoch(self, epoch: int) -> None:
        """Says which `epoch` comes next. loaderpool's loaders call it themselves, and follow a call of yours."""
        self.epoch = epoch

    def _first_draw(self) -> int:
        """Of the pass that this thread is loading for. So it holds inside other datasets, and with several loaders."""
        fetcher = generators.scope.fetcher
        follows = fetcher is not None and (fetcher.spec.dataset is self or not self._asked[0])
        return self._size * (fetcher.epoch if follows else self.epoch)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if not -(size := self._size) <= (index := operator.index(index)) < size:
            raise IndexError(f"index {index} is out of range for a Mix of length {size}")
        return self._draw(self._first_draw() + index % size)

    def _draw(self, number: int) -> Any:
        source, index = self._schedule.at(number)
        return inner._draw(index) if (inner := self._inner[source]) else self.datasets[source][index]

    def _difference(self, saved: Recipe, draws: int) -> str:
        """What would have made the first `draws` other ones than they were with that recipe, if anything."""
        ours = self._recipe
        if not draws:
            return ""
        if saved["seed"] != ours["seed"]:
            return f"its seed was {saved['seed']}, and is {ours['seed']}"
        for then, now in zip_longest(_reached(saved, draws), _reached(ours, draws)):
            if then != now:
                return f"its weights differ from draw {min(each[0] for each in (then, now) if each)} on"
        parts = zip(saved["sources"], ours["sources"], self._inner, self._schedule.counts(draws))
        for number, (then, now, inner, count) in enumerate(parts):
            if inner and isinstance(then, dict):
                if difference := inner._difference(then, count):
                    return f"in datasets[{number}], {difference}"
            elif count and then != now:
                return f"datasets[{number}] has another length"
        return ""

    def __repr__(self) -> str:
        return f"<Mix of {self._size} draws from {len(self.datasets)} datasets>"


def _source(name: str, dataset: Any) -> Any:
    if as_mix(dataset) and type(dataset).__getitem__ is not Mix.__getitem__:
        raise TypeError(f"{name} is a Mix with a __getitem__ of its own, which would be bypassed. Wrap its sources")
    return by_position(name, dataset)


def _reached(recipe: Recipe, draws: int) -> list[tuple[int, dict[int, int]]]:
    """Sources without a weight don't count, so a later phase may add some."""
    return [
        (first, {source: weight for source, weight in enumerate(weights) if weight})
        for first, weights in recipe["phases"]
        if first < draws
    ]


def as_mix(dataset: Any) -> Mix | None:
    return dataset if issubclass(type(dataset), Mix) else None
