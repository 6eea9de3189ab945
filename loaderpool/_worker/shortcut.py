"""Finding a shortcut, using it only once it has been seen to give what the ordinary way gives, and saying so."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from loaderpool._batch import Collator, Reserve, encode
from loaderpool._compat import Shortcut, framework
from loaderpool._errors import raise_if_from_handler
from loaderpool._native.indices import Indices
from loaderpool._native.rows import Irregular
from loaderpool._options import Options
from loaderpool._protocol import Notes
from loaderpool._random import generators
from loaderpool._tables import Declined, gathering

_COMPARED = 2  # samples
_TRIES = 2  # a dataset may open its files, or import its libraries, for its first sample
_MISSES, _REST = 4, 64  # batches: after so many in a row that a shortcut had to leave, it rests for so many
_OWN_COLLATE = "The collate_fn needs the samples one by one. If it only stacks them, leave it out"


class CheckedShortcut:
    """One epoch's. It has a shortcut to whole batches, or else perhaps one to samples.

    `dataset` is None for a stream. Once it `is_idle`, it has nothing more to do.
    """

    def __init__(self, dataset: Any, options: Options, collator: Collator, reserve: Reserve) -> None:
        self._dataset, self._options, self._collator, self._reserve = dataset, options, collator, reserve
        self._to_batches: Shortcut | None = None
        self._to_samples: Shortcut | None = None
        self._batch_tries = _TRIES if dataset is not None and options.threads_per_worker == 1 else 0
        self._sample_tries = _TRIES
        self._misses = self._resting = 0
        self._name: str | None = None
        self._hint: str | None = None
        self._told: tuple[str | None, str | None] = None, None
        self._warnings: list[str] = []
        self.is_idle = False

    def batch(self, indices: Any, note: Callable[[], Notes]) -> Any:
        """Whatever goes wrong is left to the ordinary way, which then names the sample or skips it."""
        if self._resting:
            self._resting -= 1
            return None
        try:
            if self._to_batches is None and self._batch_tries:
                self._batch_tries -= 1
                self._choose(indices)
            if (shortcut := self._to_batches) is None:
                return None
            batch = shortcut.batch(indices, self._reserve)
        except Declined as declined:
            self._hint = str(declined)
            return None
        except Irregular as irregular:
            batch, self._hint = None, f"Some batches are made sample by sample, since {irregular}"
        except Exception as error:
            raise_if_from_handler(error)
            batch = None
        if batch is None:
            self._miss()
        elif self._misses or self._name is None:
            self._misses, self._name = 0, self._to_batches and self._to_batches.name  # type: ignore[assignment]
            self.tell(note)
        return batch

    def _miss(self) -> None:
        self._misses += 1
        if self._misses >= _MISSES and self._batch_tries:  # the dataset has changed, or its first sample was an odd one
            self._to_batches, self._misses = None, 0
        elif self._misses >= _MISSES:
            self._resting = _REST

    def _choose(self, indices: Any) -> None:
        self._hint = None
        if not self._collator.batched:
            found = framework().shortcut_for_keys(self._dataset, self._options.collate_fn)
        elif (stacking := self._collator.stacking) is None:
            raise Declined(_OWN_COLLATE)
        else:
            found = gathering(self._dataset, indices, stacking)
        if found is not None and self._agrees(found, indices):
            self._to_batches = found

    def _agrees(self, shortcut: Shortcut, indices: Any) -> bool:
        heap = self._reserve and (lambda size: None)
        collator, dataset = self._collator.with_memory(heap), self._dataset
        few = list(islice(indices, _COMPARED)) if collator.batched else indices[:_COMPARED]
        with generators.preserved():
            before = generators.fingerprint()
            if (quick := shortcut.batch(_first(indices) if collator.batched else few, heap)) is None:
                return False
            if collator.batched:
                getitems = getattr(dataset, "__getitems__", None)
                samples = getitems(few) if getitems else [dataset[index] for index in few]
                if collator.is_customised(samples[0]):
                    return False
                ordinary = collator.collate(samples, few)
            else:
                ordinary = collator.finish([dataset[few]], False)
            # A message holds the structure, and each leaf's dtype, layout and bytes.
            ours, theirs = (encode(shortcut.comparable(batch)).to_bytes() for batch in (quick, ordinary))
            if ours == theirs and before == generators.fingerprint():
                return True
        self._batch_tries = 0
        self._warn_of(shortcut.name)
        return False

    def samples(self, indices: Sequence[Any], before_sample: Callable[[int], None], may_replace: bool) -> Any:
        """Begins a batch that is made the ordinary way. Returns what to index in the dataset's place, or None."""
        if self._to_samples is None and self._to_batches is None and self._sample_tries:
            self._sample_tries -= 1
            # Only the stacker can be given a Deferred, and threads had better do their own writing.
            stacks = self._collator.stacking is not None and not self._collator.is_customised(())
            dataset, threads = self._dataset if may_replace else None, self._options.threads_per_worker
            in_worker = self._reserve is not None
            self._to_samples = framework().image_shortcut(dataset, stacks and threads == 1, in_worker, threads)
        return self._to_samples and self._to_samples.samples(indices, before_sample)

    def tell(self, note: Callable[[], Notes]) -> None:
        """After a batch: adds to its notes what is new."""
        if (shortcut := self._to_samples) is not None:
            shortcut.end_batch()
            if shortcut.differs:
                self._name = None
                self._warn_of("torchvision's steps are fused")
            elif self._to_batches is None and (shortcut.name or shortcut.hint):
                self._name, self._hint, self._batch_tries = shortcut.name, shortcut.hint, 0
            if shortcut.differs or shortcut.is_spent:
                self.close()
        news = self._name, self._hint
        if news != self._told:
            self._told = note().shortcut = news
        while self._warnings:
            note().warnings.append(self._warnings.pop())
        self.is_idle = not (self._to_batches or self._to_samples or self._batch_tries or self._sample_tries)

    def _warn_of(self, name: str | None) -> None:
        self._hint = None
        self._warnings.append(
            f"A shortcut ({name}) gave other results than the dataset itself, so it isn't used. The batches are right. "
            "Pass shortcuts=False to silence this."
        )

    def close(self) -> None:
        shortcut, self._to_samples, self._sample_tries = self._to_samples, None, 0
        if shortcut is not None:
            shortcut.close()


def _first(indices: Any) -> Any:
    if type(indices) is Indices:
        return Indices(indices.data[: 8 * _COMPARED], indices.kind)
    return list(islice(indices, _COMPARED))
