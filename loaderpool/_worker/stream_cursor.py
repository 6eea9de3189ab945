"""A stream's cursor. A stream that is read again may give other items, so its marks carry checks of some batches."""

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from time import perf_counter
from typing import Any, Protocol

from loaderpool._batch import Builder
from loaderpool._compat import Known
from loaderpool._errors import ignoring
from loaderpool._marks import Anchor, Check, Cursor, Draws, Mark, Snapshot, digest, stateful
from loaderpool._objects import tree
from loaderpool._protocol import RestartCause

from .stream_draws import States, StreamDraws

Add = Callable[[Any], object]

_FIRST_ITEMS, _LATER_ITEMS = 16, 4  # of a batch, that its check covers
_TRIAL_ITEMS = 256
_CHECK_SECONDS = 60e-6  # roughly, beside the digests
_UNSURE = (
    "The stream raised before the state was saved, but not as it was read again, so it may resume an item early or "
    "late. Give it state_dict() and load_state_dict()."
)
_REPEATS = (
    "The stream repeats some batches: it goes on from {} before the loaded position, since reading on from its own "
    "state gave other items than at first. Take a state_dict() early in the run, after which all are exact."
)


class Reader(Protocol):
    """What a cursor needs of the fetcher."""

    def start_batch(self, number: int, seeded_as: int) -> None: ...

    def read_run(self, items: Any, count: int, add: Add) -> int: ...

    def builder_to_repeat(self) -> Builder | None:
        """If collating moves generators that the stream goes on with."""


class StreamCursor(Cursor):
    _in_front: Iterator[Any]  # items that were read too early, and then those that weren't
    _behind: Iterator[Any]

    def __init__(self, stream: Any, size: int, reader: Reader, draws: StreamDraws) -> None:
        super().__init__(stream, stream if stateful.has_state(stream) else None)
        self._size, self._reader, self._draws = size, reader, draws
        self._unread = self._as_first = True  # the first read has the random numbers of a pass's first
        self._may_be_spent = self._has_drawn = self._has_spare_check = self._has_own_anchor = self._seeks = False
        self._left: States | None = None  # the generators after the last read, if the checks so far explain them
        self._held: list[Any] = []  # the first batch, until it has passed its check
        self._digests: list[int] = []
        self._before_first: Draws = {}
        self.batches = self._next_check = 0
        self._check_due = 0.0
        self.changed = False  # `mark` has more that is new than its count
        self.warnings: list[str] = []
        self.anew: RestartCause | None = None

    def start(self, mark: Mark) -> None:
        self._seeks = mark != Mark()
        self._has_drawn, self._has_own_anchor = any(check.after for check in mark.checks), mark.at_anchor
        if mark.batches:
            self._draws.take_start(mark.checks[0].before if mark.checks else {})
            self._before_first = next((check.before for check in mark.checks if check.number == 1), {})
            same = self.seek(mark, goes_on=True)
            if same and self._draws.were_shared and not mark.anchor.batches:
                same = not self._do_draws_choose(mark) and self.seek(mark, goes_on=True)
            if same:
                self.batches, self.anew = mark.batches, None
            else:
                self._fall_back(mark)
            self._draws.end_replay(same)
        else:
            if mark.anchor != Anchor() and stateful.carries_state(self._iterable):
                self.seek(mark, goes_on=False)
            self._open(mark.anchor._replace(earlier=None))
            self.anew = None
        self.mark, self._held = self.mark._replace(failures=()), []  # the loop keeps those, and is sent each once

    def _do_draws_choose(self, mark: Mark) -> bool:
        """Whether its draws decide which items come later, as a shuffle buffer's do, and not just augment each.

        It matters where the loop drew from the same generator, since only the checked batches can then have the
        numbers that they had, and they show little of a large buffer.
        """
        seen = []
        for seed in range(2):
            self._open_from_start(mark.anchor)
            self.items()
            self._draws.replay(self._before_first, is_first=True)
            self._read(1, id)
            self._draws.seed(seed)
            self._read(min(mark.batches * self._size, _TRIAL_ITEMS) - 1, id)
            self._draws.seed(2)
            seen.append(digests := list[int]())
            self._read(4 * _TRIAL_ITEMS, lambda item: digests.append(digest.of_item(item)))
        return seen[0] != seen[1]

    def _fall_back(self, mark: Mark) -> None:
        """A repeat is better than a loss."""
        if mark.anchor.batches:
            if self.anew is RestartCause.TOO_SHORT:
                raise ValueError(
                    f"The stream ended before the loaded state's batch {mark.batches}. To start the epoch anew, call "
                    "set_epoch() instead of loading the state."
                )
            self.warnings.append(_REPEATS.format(mark.batches - mark.anchor.batches))
            self._open(mark.anchor._replace(batches=mark.batches, earlier=None))
            self.mark, self.anew, self.changed = self.mark._replace(checks=mark.checks[:2]), None, True
            return
        self.anew, self.warnings = self.anew or RestartCause.OTHER_ITEMS, []
        if self._held:  # these may never come again
            self._put_in_front(self._held)
            self.batches = 0
        else:
            self._open_from_start(mark.anchor)

    def _open(self, anchor: Anchor) -> None:
        super()._open(anchor)
        if self._seeks:
            self._draws.restart()
        self.batches, self._unread, self._as_first, self._held = anchor.batches, True, True, []

    def items(self) -> Iterator[Any]:
        if self._items is not None:
            return self._items
        with self._draws.standing_in({}):
            self._in_front, self._behind = iter(()), super().items()
        return self._behind

    def _put_in_front(self, items: list[Any]) -> None:
        self._in_front = iter([*items, *self._in_front])
        self._items = chain(self._in_front, self._behind)

    def close(self) -> None:
        super().close()
        self._in_front = self._behind = iter(())

    def _open_from_start(self, anchor: Anchor) -> None:
        self._put_back(anchor)
        self._open(anchor)

    def _put_back(self, anchor: Anchor) -> None:
        """After a whole pass it reads nothing, since a stream's items may be gone once read."""
        if anchor.snapshot is None or not stateful.carries_state(self._iterable):
            return
        self._may_be_spent = not anchor.broken_off
        super()._put_back(anchor) if anchor.broken_off else self._load_owner(anchor.snapshot)

    def _go_on_at(self, anchor: Anchor) -> bool:
        """Starts from the earlier anchor only if this one's batch drew, since the read after a load draws otherwise."""
        super()._go_on_at(anchor if anchor.drew else anchor._replace(earlier=None))
        return True

    def _repeat(self, mark: Mark) -> bool:
        """The first read after a load also starts the stream over, and may draw for that, for its items, or both."""
        anchor = mark.anchor
        if not anchor.batches:
            self._open_from_start(anchor)
            return self._read_up_to(mark)
        as_built = Anchor(None if self._has_own_anchor else self.between_passes())
        first_drew = any(check.after for check in mark.checks if check.number == anchor.batches + 1)
        for as_first in (False, True) if first_drew else (True,):
            self._open(anchor)
            self._as_first = as_first
            if self._read_up_to(mark):
                return True
        if self.anew is RestartCause.TOO_SHORT or self._has_own_anchor:
            return False
        self._open_from_start(as_built)
        same, self.anew = self._read_up_to(mark), None
        return same

    def _read_up_to(self, mark: Mark) -> bool:
        failures, checks = {number: rest for number, *rest in mark.failures}, {c.number: c for c in mark.checks}
        self.anew = None
        self.items()
        while self.batches < mark.batches:
            self._begin_batch()
            if self.batches in failures:
                self._fail_again(*failures[self.batches])
            elif not self._read_again(checks.get(self.batches)):
                return False
        return True

    def _read_again(self, check: Check | None) -> bool:
        restarts, builder = self._unread and self.batches > 1, self._reader.builder_to_repeat()
        add: Add = builder.add if builder else id
        if check is not None:
            if not (restarts and self._as_first):
                self._draws.replay(check.before, self.batches == 1)
            before, add = self._draws.states(), self._digesting(add, hold=self.batches == 1)
        if not self._read(self._size, add):
            self.anew = RestartCause.TOO_SHORT
            return False
        if check is not None:
            # Other draws than at first mean that restarting the stream has used random numbers too.
            drew_more = (
                restarts and not self._as_first and check.after != self._draws.digest(before, self._draws.states())
            )
            differs = check.digest not in (None, digest.of_numbers(self._digests))
            if drew_more or (differs and not (self._has_own_anchor and self._as_first)):  # there the state decides
                return False
            self._held = []
        if builder is not None:
            builder.result()
        return True

    def _fail_again(self, taken: int, expected: int) -> None:
        with ignoring(Exception):
            self._read(taken, id)
            # Either the stream wasn't what failed, or it isn't known whether its failure used up an item.
            if expected >= 0 and (not expected or self.digest_of_next() != expected):
                self.warnings.append(_UNSURE)

    def digest_of_next(self) -> int:
        for item in self.items():
            self._put_in_front([item])
            with ignoring(Exception):
                return zlib.crc32(pickle.dumps(item, 4))
            break
        return 0

    def _begin_batch(self) -> None:
        self.batches += 1
        self._reader.start_batch(self.batches, 1 if self._unread and self._as_first else self.batches)

    def _read(self, count: int, add: Add) -> int:
        if not self._unread:
            return self._reader.read_run(self._items, count, add)
        self._unread = False
        try:
            # A stream that resumes from its own state starts over in its first read, and may shuffle as it did then.
            with (
                self._draws.standing_in(self._before_first)
                if self._as_first and self.batches > 1
                else contextlib.nullcontext()
            ):
                taken = self._reader.read_run(self.items(), count, add)
            if not taken and self._may_be_spent:  # that only used up the loaded position
                self._items = None
                return self._reader.read_run(self.items(), count, add)
            return taken
        finally:
            self._may_be_spent = False
            # A Hugging Face stream would start from the loaded state again in every later pass.
            if self._loaded and Known.STREAM.includes(self._iterable):
                self._iterable._starting_state_dict = None

    def _digesting(self, add: Add, hold: bool = False) -> Add:
        """Before the batch is collated, and before the stream can reuse an item's memory."""
        most, self._digests = _FIRST_ITEMS if self.batches == 1 else _LATER_ITEMS, []

        def digest_and_add(item: Any) -> None:
            if len(self._digests) < most:
                started = perf_counter()
                self._digests.append(digest.of_item(item))
                self._spent += perf_counter() - started
            if hold:
                self._held.append(tree.duplicate(item))
            add(item)

        return digest_and_add

    def read(self, add: Add, wanted: bool, prepare: Callable[[], object] | None) -> int:
        """Gives one batch's items to `add`, and returns their number. `wanted` says that states are being taken."""
        number = self.batches + 1
        if number < self._next_check and not (wanted or prepare) and perf_counter() < self._check_due:
            self.batches = number
            self._reader.start_batch(number, number)
            return self._reader.read_run(self._items, self._size, add)
        self.resting, first = False, self._unread
        self._begin_batch()
        if self.stateful:
            return self._read_with_state(add, wanted, first, prepare or tuple)
        before = self._draws.states()
        if prepare is not None:
            prepare()
        if taken := self._read(self._size, self._digesting(add)):
            self._add_check(before, self._draws.states(), lasts=False)
            self._has_spare_check &= bool(number & (number - 1) or self.mark.checks[-1].before)
            # Whatever the time, the latest check is never more than an eighth of the pass behind.
            step = 1 << max(number.bit_length() - 4, 0)
            self._next_check, self._check_due = (number // step + 1) * step, self._time_to_spare_at
        return taken

    def _read_with_state(self, add: Add, wanted: bool, first: bool, prepare: Callable[[], object]) -> int:
        """A batch that drew is read again with its check's generators. After a small state it gets an anchor too."""
        before, anchor = self._draws.states(), self.mark.anchor
        if self._draws.shared and before != self._left:
            self._left = None
        since = sum(check.number > anchor.batches for check in self.mark.checks)
        checked = not since or (self._has_drawn and self._left is None)
        prepare()
        taken = self._read(self._size, self._digesting(add) if checked else add)
        after = self._draws.states()
        self._drew = after != before
        self._has_drawn |= self._drew
        if taken < self._size:
            return taken
        if checked:
            self._add_check(before, after, lasts=self._drew or not since)
        if self._left is not None or (checked and self._drew):
            self._left = after
        self.mark = self.mark._replace(batches=self.batches)
        snapshot_is_cheap = anchor.snapshot is None or anchor.snapshot.size < Snapshot.LARGE * (since + checked or 1)
        if first or wanted or self._has_time or (self._drew and (self._left is None or snapshot_is_cheap)):
            self.set_anchor()
        return taken

    def _add_check(self, before: States, after: States, lasts: bool) -> None:
        """It takes the place of the latest one, unless that `lasts` or is the first."""
        start, *kept = self.mark.checks[: -1 if self._has_spare_check else None] or [Check(0, None, {}, 0)]
        draws, items = self._draws, digest.of_numbers(self._digests)
        checks = start._replace(before=draws.record_start(after, start.before)), *kept
        new = Check(self.batches, items, draws.record(before), draws.digest(before, after))
        self._has_spare_check, self._spent = bool(kept) and not lasts, self._spent + _CHECK_SECONDS
        self.mark, self.changed = self.mark._replace(batches=self.batches, checks=(*checks, new)).trimmed(), True

    def set_anchor(self, after_failure: bool = False) -> None:
        mark = self.mark._replace(batches=self.batches)
        anchor = self._anchor_at(mark)
        anchor = anchor._replace(earlier=None) if after_failure else anchor
        self.mark = mark._replace(anchor=anchor, checks=mark.checks[:2] + mark.checks[2:][-1:])
        self._left, self._has_spare_check, self.changed = None, False, True

    def end(self, carries_over: bool) -> None:
        carries_over = carries_over and stateful.carries_state(self._iterable)
        self.mark = Mark(self.batches, anchor=Anchor(self.between_passes() if carries_over else None), ended=True)
        self.changed = True
