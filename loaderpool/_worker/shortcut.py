"""Using a shortcut only once it has been seen to give what the ordinary way gives."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from loaderpool._batch import Collator, Reserve, choose_shortcut, encode
from loaderpool._compat import Shortcut, Substitute, framework
from loaderpool._errors import ignoring, raise_if_from_handler
from loaderpool._options import Options
from loaderpool._protocol import Notes
from loaderpool._random import generators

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
        found = None
        with ignoring(Exception):
            if options.shortcuts and options.threads_per_worker == 1:
                if collator.batched:
                    found = choose_shortcut(dataset, collator.stacking)
                else:
                    found = framework().shortcut_for_keys(dataset, options.collate_fn)
        return None if found is None else cls(found, dataset, collator, reserve)

    def make(self, indices: Any, note: Callable[[], Notes]) -> Any:
        """Whatever goes wrong is left to the ordinary way, which then names the sample or skips it."""
        if self._agrees is False:
            return None
        try:
            if self._agrees is None:
                self._compare(indices, note)
            batch = self._shortcut.make(indices, self._reserve) if self._agrees else None
        except Exception as error:
            raise_if_from_handler(error)
            return None
        if batch is not None and not self._used:
            self._used, note().shortcut = True, self._shortcut.name
        return batch

    def _compare(self, indices: Any, note: Callable[[], Notes]) -> None:
        """Only this batch decides, so that a dataset which the shortcut declines isn't compared again and again."""
        heap, self._agrees = self._reserve and (lambda size: None), False
        collator, dataset = self._collator.with_memory(heap), self._dataset
        few = list(islice(indices, _COMPARED)) if collator.batched else indices[:_COMPARED]
        with generators.preserved():
            before = generators.fingerprint()
            if (quick := self._shortcut.make(few, heap)) is None:
                return
            if collator.batched:
                getitems = getattr(dataset, "__getitems__", None)
                samples = getitems(few) if getitems else [dataset[index] for index in few]
                if collator.is_customised(samples[0]):
                    return
                ordinary = collator.collate(samples, few)
            else:
                ordinary = collator.finish([dataset[few]], False)
            # A message holds the structure, and each leaf's dtype, layout and bytes.
            ours, theirs = (encode(self._shortcut.comparable(batch)).to_bytes() for batch in (quick, ordinary))
            self._agrees = ours == theirs and before == generators.fingerprint()
        if not self._agrees:
            _warn_of(self._shortcut.name, note())
