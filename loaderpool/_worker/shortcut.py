"""Using a shortcut only once it has been seen to give what the ordinary way gives."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from loaderpool._batch import Collator, Reserve, choose_shortcut, encode
from loaderpool._common import Notes, Options, Shortcut, Substitute, framework, generators, ignoring

_COMPARED = 2  # samples
_LOOKED_AT = 16  # to find as many that a substitute serves


def _warn_of(name: str, notes: Notes) -> None:
    notes.warnings.append(
        f"A shortcut ({name}) gave other results than the dataset itself, so it isn't used. The batches are right. "
        "Pass shortcuts=False to silence this."
    )


def choose_substitute(
    dataset: Any, indices: list[Any], defer: bool, before_sample: Callable[[int], None], note: Callable[[], Notes]
) -> Substitute | None:
    found, agreed = None, 0
    with ignoring(Exception):
        found = framework().substitute(dataset, indices[:_LOOKED_AT], defer)
    if found is None:
        return None
    for offset, index in enumerate(indices[:_LOOKED_AT]):
        before_sample(offset)
        with ignoring(Exception):  # a bad sample, which will raise again in its turn
            if (agrees := found.agrees(index)) is False:
                _warn_of(found.name, note())
                return None
            agreed += bool(agrees)
        if agreed == _COMPARED:
            break
    if agreed:
        note().shortcut = found.name
    return found if agreed else None


class CheckedShortcut:
    """One epoch's."""

    def __init__(self, shortcut: Shortcut, dataset: Any, collator: Collator, reserve: Reserve) -> None:
        self._shortcut, self._dataset, self._collator, self._reserve = shortcut, dataset, collator, reserve
        self._agrees: bool | None = None
        self._used = False

    @classmethod
    def choose(cls, dataset: Any, options: Options, collator: Collator, reserve: Reserve) -> "CheckedShortcut | None":
        with ignoring(Exception):
            if (
                options.shortcuts
                and options.threads_per_worker == 1
                and (found := choose_shortcut(dataset, collator.stacking))
            ):
                return cls(found, dataset, collator, reserve)
        return None

    def make(self, indices: Any, note: Callable[[], Notes]) -> Any:
        """Whatever goes wrong is left to the ordinary way, which then names the sample or skips it."""
        with ignoring(Exception):
            if self._agrees is None:
                self._compare(list(islice(indices, _COMPARED)), note)
            if self._agrees and (batch := self._shortcut.make(indices, self._reserve)) is not None:
                if not self._used:
                    self._used, note().shortcut = True, self._shortcut.name
                return batch
        return None

    def _compare(self, indices: list[Any], note: Callable[[], Notes]) -> None:
        """Only this batch decides, so that a dataset which the shortcut declines isn't compared again and again."""
        heap, self._agrees = self._reserve and (lambda size: None), False
        with generators.preserved():
            before = generators.fingerprint()
            if (quick := self._shortcut.make(indices, heap)) is None:
                return
            getitems = getattr(self._dataset, "__getitems__", None)
            samples = getitems(indices) if getitems else [self._dataset[index] for index in indices]
            if self._collator.is_customised(samples[0]):
                return
            ordinary = self._collator.with_memory(heap).collate(samples, indices)
            # A message holds the structure, and each leaf's dtype, layout and bytes.
            self._agrees = (
                encode(quick).to_bytes() == encode(ordinary).to_bytes() and before == generators.fingerprint()
            )
        if not self._agrees:
            _warn_of(self._shortcut.name, note())
