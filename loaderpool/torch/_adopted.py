"""Our loader under one of Accelerate's wrappers. The wrapper counts the epochs and reads ahead, and this follows it."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from loaderpool._compat import Known
from loaderpool._pipeline import Plan

from ._loader import DataLoader
from ._ranks import Resuming


class _NoBatches(Exception):
    pass


class Adopted(DataLoader[Any]):
    _lp_skip = 0
    _lp_is_dispatched = False
    _lp_latest_kept: deque[list[bool]] | None = None  # with max_skips, which samples the last two batches have
    _lp_is_beginning = _lp_has_fetched = False
    _lp_began_at: int | None = None  # the epoch of the last pass, unless the user has named one since

    @property
    def _lp_host(self) -> Resuming:
        tracker = self._lp_kept.tracker
        if not isinstance(tracker.host, Resuming):
            tracker.host = Resuming()
        return tracker.host

    def _lp_plan(self, **inputs: Any) -> Plan:
        return super()._lp_plan(skip_batches=self._lp_skip, reads_for_all=self._lp_is_dispatched, **inputs)

    def __len__(self) -> int:
        return max(0, super().__len__() - self._lp_skip)

    def __iter__(self) -> Any:
        # A dispatcher goes by the rows that it sees, and serves a loader that skips only on one rank.
        self._lp_latest_kept = deque(maxlen=2) if self.max_skips and not self._lp_is_dispatched else None
        self._lp_host.shown, batches = None, super().__iter__()
        return batches if self._lp_latest_kept is None else self._noting_kept(batches, self._lp_latest_kept)

    def _noting_kept(self, batches: Iterator[Any], latest: deque[list[bool]]) -> Iterator[Any]:
        for batch in batches:
            latest.append(self._lp_kept.history.kept_in_last_batch())
            yield batch

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lp_join_frameworks()

    # The wrapper's own methods of these names lead here.

    def _lp_on_begin(self, theirs: Any, wrapper: Any) -> None:
        theirs(wrapper)
        self._lp_is_beginning = True

    def _lp_on_set_epoch(self, theirs: Any, wrapper: Any, epoch: int) -> None:
        """It calls this itself after `begin`, with a count of only the passes that ran to their end."""
        is_beginning, self._lp_is_beginning = self._lp_is_beginning, False
        epoch += is_beginning and self._lp_keyed and epoch == self._lp_began_at
        self._lp_began_at = epoch if is_beginning else None
        theirs(wrapper, epoch)
        if is_beginning:
            self._lp_kept.tracker.counter.follow(self._lp_samplers(), int(epoch))

    def _lp_on_iter(self, theirs: Any, wrapper: Any) -> Iterator[Any]:
        """A dispatcher fails on an epoch without batches, as a finished one is that the program has loaded and set."""
        self._lp_has_fetched = False
        try:
            yield from theirs(wrapper)
        except _NoBatches:
            wrapper.iteration += 1
            wrapper.end()

    def _lp_on_fetch_batches(self, theirs: Any, wrapper: Any, iterator: Any) -> Any:
        batch, description = theirs(wrapper, iterator)  # which every rank gets
        if description[0] is None and not self._lp_has_fetched:
            raise _NoBatches
        self._lp_has_fetched = True
        return batch, description

    def _lp_on_update_state_dict(self, theirs: Any, wrapper: Any) -> None:
        """It calls this before each read ahead. A dispatcher reads a batch for each rank, all for one step."""
        for_one_step = wrapper.state.num_processes if self._lp_is_dispatched and not wrapper.split_batches else 1
        if wrapper.end_of_dataloader or not self._lp_kept.counters.totals.batches % for_one_step:
            self._lp_host.shown = self._lp_checkpoint(fresh=wrapper.use_stateful_dataloader)

    def _lp_on_state_dict(self, theirs: Any, wrapper: Any) -> dict[str, Any]:
        return self.state_dict()

    def _lp_on_load_state_dict(self, theirs: Any, wrapper: Any, state_dict: Mapping[str, Any]) -> None:
        self.load_state_dict(state_dict)
        if (loaded := self._lp_kept.tracker.counter.next.loaded) is not None:
            wrapper.iteration, self._lp_began_at, self._lp_host.shown = loaded.following, None, None
            self._lp_host.is_due = (
                bool(loaded.position.streams) and loaded.position.under_way and not self._lp_is_dispatched
            )


def is_ours(wrapper: Any) -> bool:
    return Known.WRAPPER.includes(wrapper) and isinstance(vars(wrapper).get("base_dataloader"), Adopted)
