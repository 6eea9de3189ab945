"""Our loader under one of Accelerate's wrappers. The wrapper counts the epochs and reads ahead, and this follows it.

The epoch is what `set_epoch` got, or else the number of passes. Without a seed, only whole passes count.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from loaderpool._compat import Known
from loaderpool._datasets import as_mix
from loaderpool._engine import join_frameworks

from ._loader import DataLoader
from ._ranks import Resuming


class _NoBatches(Exception):
    pass


class Adopted(DataLoader[Any]):
    _latest_kept: deque[list[bool]] | None = None  # with max_skips, which samples the last two batches have
    _is_beginning = _has_fetched = False
    _began_at: int | None = None  # the epoch of the last pass, unless the user has named one since

    @property
    def _resume_policy(self) -> Resuming:
        tracker = self._loaderpool.tracker
        if not isinstance(tracker.policy, Resuming):
            tracker.policy = Resuming()
        return tracker.policy

    def __len__(self) -> int:
        return max(0, super().__len__() - self._loaderpool.skip_batches)

    def __iter__(self) -> Any:
        # A dispatcher goes by the rows that it sees, and serves a loader that skips only on one rank.
        self._latest_kept = deque(maxlen=2) if self.max_skips and not self._loaderpool.reads_for_all else None
        self._resume_policy.shown, batches = None, super().__iter__()
        return batches if self._latest_kept is None else self._noting_kept(batches, self._latest_kept)

    def _noting_kept(self, batches: Iterator[Any], latest: deque[list[bool]]) -> Iterator[Any]:
        for batch in batches:
            latest.append(self._loaderpool.kept.history.kept_in_last_batch())
            yield batch

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        join_frameworks()

    # The wrapper's own methods of these names lead here.

    def _on_begin(self, theirs: Any, wrapper: Any) -> None:
        theirs(wrapper)
        self._is_beginning = True

    def _on_set_epoch(self, theirs: Any, wrapper: Any, epoch: int) -> None:
        """It calls this itself after `begin`, with a count of only the passes that ran to their end."""
        is_beginning, self._is_beginning = self._is_beginning, False
        epoch += is_beginning and (self._loaderpool.keyed or bool(as_mix(self.dataset))) and epoch == self._began_at
        self._began_at = epoch if is_beginning else None
        theirs(wrapper, epoch)
        if is_beginning:
            self._loaderpool.tracker.counter.follow(self._loaderpool.samplers(self), int(epoch))

    def _on_iter(self, theirs: Any, wrapper: Any) -> Iterator[Any]:
        """A dispatcher fails on an epoch without batches, as a finished one is that the program has loaded and set."""
        self._has_fetched = False
        try:
            yield from theirs(wrapper)
        except _NoBatches:
            wrapper.iteration += 1
            wrapper.end()

    def _on_fetch_batches(self, theirs: Any, wrapper: Any, iterator: Any) -> Any:
        batch, description = theirs(wrapper, iterator)  # which every rank gets
        if description[0] is None and not self._has_fetched:
            raise _NoBatches
        self._has_fetched = True
        return batch, description

    def _on_update_state_dict(self, theirs: Any, wrapper: Any) -> None:
        """It calls this before each read ahead. A dispatcher reads a batch for each rank, all for one step."""
        for_one_step = (
            wrapper.state.num_processes if self._loaderpool.reads_for_all and not wrapper.split_batches else 1
        )
        if wrapper.end_of_dataloader or not self._loaderpool.kept.counters.totals.batches % for_one_step:
            self._resume_policy.shown = self._loaderpool.checkpoint(self, fresh=wrapper.use_stateful_dataloader)

    def _on_state_dict(self, theirs: Any, wrapper: Any) -> dict[str, Any]:
        return self.state_dict()

    def _on_load_state_dict(self, theirs: Any, wrapper: Any, state_dict: Mapping[str, Any]) -> None:
        self.load_state_dict(state_dict)
        if (loaded := self._loaderpool.tracker.counter.next.loaded) is not None:
            wrapper.iteration, self._began_at, self._resume_policy.shown = loaded.following, None, None
            self._resume_policy.is_due = (
                bool(loaded.position.streams) and loaded.position.under_way and not self._loaderpool.reads_for_all
            )


def is_ours(wrapper: Any) -> bool:
    return Known.WRAPPER.includes(wrapper) and isinstance(vars(wrapper).get("base_dataloader"), Adopted)
