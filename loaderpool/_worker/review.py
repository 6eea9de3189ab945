"""A persistent worker between two epochs, when the training process has changed the dataset.

It says which changes it has, and what a successor would need to go on with its random numbers.
"""

import pickle
from typing import Any

from loaderpool._changes import fingerprint
from loaderpool._compat import load_framework
from loaderpool._errors import ignoring
from loaderpool._objects import Explorer, Kind, Place
from loaderpool._protocol import ChangeReport, Difference, RngHandoff, Task
from loaderpool._random import OwnedGenerators, generators

from .fetcher import Fetcher


class ChangeChecker(Fetcher):
    """Stands in for the fetcher. Its batch is a ChangeReport."""

    def __init__(self, fetcher: Fetcher, differences: list[Difference]) -> None:
        super().__init__(fetcher.spec, fetcher.board, fetcher.reserve)
        self._fetcher, self._differences, self._explorer = fetcher, differences, Explorer()

    def load(self, task: Task, indices: Any) -> ChangeReport:
        return ChangeReport([self._reconcile(each) for each in self._differences], self._fetcher.save_rng())

    def _find(self, place: Place) -> Any:
        if place.owner is None:
            return self.spec.roots[place.key]
        return self._explorer.part(self._find(place.owner), place)

    def _reconcile(self, difference: Difference) -> bool:
        """Whether this worker can go on with it. A value that is to be set in place is set here."""
        place, own = difference.place, None
        with ignoring(LookupError):
            own = fingerprint(self._find(place))
        if own is not None and own == difference.new and (own.is_exact or difference.was_empty):
            return True
        if not difference.in_place:
            return difference.may_be_scratch and own != difference.old
        if difference.old is not None and own != difference.old:
            # The stream has moved it, or else worker_init_fn may have, which would then have to run again.
            return self.spec.options.worker_init_fn is None
        with ignoring(LookupError, TypeError):
            if difference.pickled and place.owner is not None and not place.kind.is_computed:
                owner, value = self._find(place.owner), pickle.loads(difference.pickled)
                if place.kind is Kind.ATTRIBUTE and isinstance(owner, type):
                    type.__setattr__(owner, place.key, value)
                else:
                    self._explorer.views(owner)[place.kind][place.key] = value
                return True
        return False

    def close(self) -> None:
        self._fetcher.close()


def load_rng(fetcher: Fetcher, handoff: RngHandoff) -> None:
    """In the worker that takes another's place, after worker_init_fn."""
    if "torch" in handoff.global_states:
        load_framework()
    roots = fetcher.spec.roots
    if not handoff.owned_states.items() <= OwnedGenerators(roots).states().items():
        # The first batch may have made one of them, or drawn a table that has to stay the same.
        with ignoring(Exception):
            fetcher.repeat(handoff.first_batch)
        OwnedGenerators(roots).restore(handoff.owned_states)
    for name, access in generators.global_generators().items():
        if name in handoff.global_states:
            access.set(handoff.global_states[name])
    fetcher.load_rng(handoff)
