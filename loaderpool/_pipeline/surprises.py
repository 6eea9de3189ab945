"""Warnings for what goes wrong between one epoch and the next. The batches stay as they are."""

from collections.abc import Callable

from loaderpool._common import WorkersCopy, ignoring
from loaderpool._order import OpenEpoch, Source

from .plan import BetweenIterators


def watch_copies(source: Source, kept: BetweenIterators) -> Callable[[Source], None]:
    """For workers that have just started. Returns the check for each later epoch that they serve."""
    if not (source.options.persistent_workers and source.options.num_workers):
        return lambda later: None
    theirs = WorkersCopy(source.dataset, source.options.collate_fn)
    told = False

    def check(later: Source) -> None:
        nonlocal told
        told |= kept.tracker.counter.dataset_epoch(later.dataset) is not None
        if path := theirs.find_change(later.dataset, later.options.collate_fn, told):
            kept.warn_once(
                f"The persistent workers don't see a change: {path} was changed after they took their copy. Call "
                "loader.close() after such a change, or turn off persistent_workers. For a dataset's set_epoch, call "
                "loader.set_epoch(epoch)."
            )

    return check


def check_length(epoch: OpenEpoch, kept: BetweenIterators) -> None:
    """At the end of a stream's epoch."""
    batches, expected = epoch.order.position().batches, 0
    with ignoring(TypeError, NotImplementedError):
        expected = epoch.source.batch_count()
    if batches < expected and not (epoch.upcoming.resumed and epoch.upcoming.resumed.position.finished):
        kept.warn_once(
            f"The epoch was shorter than len(loader) said: {batches} batches, not {expected}. Check the stream's "
            "__len__. With drop_last, each worker drops its own last batch; a loaderpool.Feed makes batches from one "
            "stream."
        )
