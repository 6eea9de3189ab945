"""Keeping persistent workers' copies of the dataset and the collate_fn as the training process has them.

| What has changed | Then |
|---|---|
| Only what a worker has come to by itself, as when a look at one sample fills a cache | Nothing |
| A stream's plain values, or a plain attribute that the dataset's own code never names | They are set in the workers |
| Anything else | New workers take over, and go on with the old ones' random numbers |

A map-style dataset isn't otherwise mended in place, since a change may come with one that can't be seen here:
`set_epoch` empties a cache that only the workers had filled.

A value that is set may have up to 1 MiB. New workers run `worker_init_fn` again, and under spawn and forkserver the
dataset still has to pickle then.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from loaderpool._batch import dump_plain
from loaderpool._changes import ABSENT, UNKNOWN, Change, ChangeWatch, fingerprint, is_plain
from loaderpool._compat import KEEP_DRAWS, package_of
from loaderpool._errors import WorkerDiedError, WorkerTimeoutError, ignoring
from loaderpool._order import Source
from loaderpool._pools import Pool
from loaderpool._protocol import ChangeReport, Difference, EpochStart, Outcome, RngHandoff, Task
from loaderpool._random import Seeds

from .supervisor import wait_for_replies


class WorkerCopies:
    """Keeps track of one pool's copies. Make it before the workers start."""

    def __init__(self, pool: Pool, source: Source, reads_all: bool) -> None:
        self._pool, self._options = pool, source.options
        self._workers, self._in_place = source.options.makers + len(source.helpers), not source.has_indices
        self._roots = {"dataset": source.dataset, "collate_fn": source.options.collate_fn}
        self._sent = ChangeWatch(self._roots, pool.forks(source.options), reads_all)
        self.reads_all = reads_all  # for the next ones

    def start(self, seeds: Seeds | None, handoffs: list[RngHandoff]) -> None:
        """Call this after the workers have started. `handoffs` are from the workers that they replace."""
        if handoffs and seeds is not None:
            self._pool.begin([EpochStart(seeds, {}, handoff=handoff) for handoff in handoffs])
        self._sent.arm()

    def changes(self, source: Source) -> list[Change]:
        changes = self._sent.changes_with({"dataset": source.dataset, "collate_fn": source.options.collate_fn})
        self.reads_all |= self._sent.may_be_mistaken
        return changes

    @contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        """For a block that does to the dataset what the workers will be told to do to their copies."""
        earlier = self._sent.changes()
        yield
        if not earlier and (changes := self._sent.changes()):
            self._sent.accept(changes)

    def bring_up_to_date(self, changes: list[Change], seeds: Seeds) -> list[RngHandoff] | None:
        """None if these workers can go on. Else their generators' states for new workers, or [] if one has failed."""
        differences = self._describe(changes)
        self._pool.begin([EpochStart(seeds, {}, differences=differences)] * self._workers)
        for worker in range(self._workers):
            self._pool.submit(worker, Task(0))
        reports: list[ChangeReport] = []
        with ignoring(WorkerDiedError, WorkerTimeoutError):
            replies = wait_for_replies(self._pool, self._workers, self._options.timeout)
            reports = [r.open() for r in sorted(replies, key=lambda r: r.worker) if r.outcome == Outcome.BATCH]
        if len(reports) < self._workers:
            return []
        # A filled cache needs only one worker to have it too. A value that is to be set needs all.
        answers = zip(differences, zip(*(report.has for report in reports)))
        if differences and all(all(has) if each.in_place else any(has) for each, has in answers):
            self._sent.accept(changes)
            return None
        renewed = tuple(f"{change.place}{step}" for change in changes for step in ".[")
        return [_without(report.handoff, renewed) for report in reports]

    def _describe(self, changes: list[Change]) -> list[Difference]:
        """Nothing if it is clear that the workers can't go on."""
        if self._in_place or all(_was_empty(each) or is_plain(each.new) or _may_be_scratch(each) for each in changes):
            with ignoring(Exception):  # a dict's key may be anything
                differences = [self._difference(change) for change in changes]
                pickle.loads(pickle.dumps(differences))
                return differences
        return []

    def _difference(self, change: Change) -> Difference:
        difference = Difference(change.place, _was_empty(change), fingerprint(change.new))
        in_place = self._in_place or self._sent.is_unused_attribute(change)
        if not (in_place or _may_be_scratch(change)):
            return difference
        old = None if change.old is ABSENT or change.old is UNKNOWN else fingerprint(change.old)
        pickled = dump_plain(change.new) if in_place else None
        return difference._replace(in_place=in_place, old=old, pickled=pickled, may_be_scratch=not in_place)


def _may_be_scratch(change: Change) -> bool:
    return change.owner is not None and package_of(change.owner.__module__) in KEEP_DRAWS


def _was_empty(change: Change) -> bool:
    return change.old is None or change.old is ABSENT


def _without(handoff: RngHandoff, renewed: tuple[str, ...]) -> RngHandoff:
    """A generator that the program has replaced or seeded starts as it says."""
    states = {place: state for place, state in handoff.owned_states.items() if not f"{place}.".startswith(renewed)}
    unmoved = {place: turn for place, turn in handoff.unmoved.items() if place in states}
    return replace(handoff, owned_states=states, unmoved=unmoved)
