"""Streams. Each worker reads its own copy, so a task says no more than "the next batch"."""

from collections.abc import Callable
from dataclasses import replace

from loaderpool._compat import Known
from loaderpool._errors import warn
from loaderpool._marks import Anchor, Cursor, Mark, stateful
from loaderpool._protocol import READ_ALONE, Notes, Outcome, RestartCause, Role, Task, UnsplitEvidence, discard

from .checkpoint import Checkpoint, Position
from .source import EpochOrder, Inputs, LogMaker, Opening, Preview, Source
from .unsplit import EACH_READ, ONE_READS, are_all_alike, ends_evidence, evidence_of

_ANEW = (
    "The stream didn't give the items that it gave before the state was saved, so the epoch starts anew and some may "
    "come twice. To resume in its middle, pass seed and let nothing else vary its order or its items, or give it "
    "state_dict() and load_state_dict()."
)

# The mark of a worker that leaves the stream to the first. Every other mark of a stream has place 0.
_IDLE = Mark(place=1, ended=True)
_PATIENCE = 5.0  # seconds. Where order doesn't matter, a worker may stand by for ever


class StreamSource(Source):
    kind = "stream"
    role = Role.STREAM
    any_worker = False

    @staticmethod
    def accepts(inputs: Inputs) -> bool:
        return inputs.sampler is None

    @property
    def _is_read_by_all(self) -> bool:
        """Each of Accelerate's ranks reads the whole stream, and keeps a part of each batch."""
        return Known.STREAM_SHARD.includes(self.dataset)

    @property
    def seed_rank(self) -> int:
        return 0 if self._is_read_by_all else super().seed_rank

    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        workers = ["num_workers"] * (len(saved.position.streams) != self.options.makers)
        return ["batch_size", "drop_last", "world_size", *["rank"] * (not self._is_read_by_all), *workers]

    def accept(self, saved: Checkpoint, make_log: LogMaker) -> Checkpoint:
        position, marks = saved.position, saved.position.streams
        carries = not (saved.goes_on and position.under_way) and any(mark.anchor != Anchor() for mark in marks)
        if len(marks) != self.options.makers or (carries and not self.options.keeps_dataset):
            marks = ()
        elif carries and saved.identity.rank != self.rank:
            warn(
                "The stream starts as you built it, without what its state_dict() carried over from earlier epochs, "
                f"since the state is rank {saved.identity.rank}'s. Save a state on each rank."
            )
            marks = ()
        elif saved.identity.rank != self.rank:  # another rank's digests say nothing
            marks = tuple(m._replace(checks=tuple(check._replace(digest=None) for check in m.checks)) for m in marks)
        return replace(saved, position=replace(position, streams=marks))

    def open(self, opening: Opening) -> EpochOrder:
        workers, position = self.options.makers, opening.position
        if opening.resumed:
            marks = list(position.streams) or [Mark(ended=position.finished)] * workers
            return _StreamOrder(self, marks, [True] * workers, position.turn)
        if opening.loaded and opening.loaded.position.streams:
            saved = opening.loaded.position.streams if self.options.keeps_dataset else [Mark()] * workers
            return _StreamOrder(self, [_after(mark) for mark in saved], [True] * workers)
        same_copies = not (opening.new_workers and self.options.num_workers)
        if same_copies and isinstance(opening.previous, _StreamOrder):
            return _StreamOrder(self, *opening.previous.left_over(workers))
        return _StreamOrder(self, [Mark()] * workers, [False] * workers)


def _after(mark: Mark) -> Mark:
    """The start of the pass after one that stopped there."""
    anchor = mark.anchor
    if mark == _IDLE:  # its copy has been read a little, and the first worker's much
        return mark
    if not anchor.batches:
        return Mark(anchor=anchor)
    # Batches that drew random numbers can't be read again under another epoch's seeds.
    if mark.at_anchor or any(check.after for check in mark.checks):
        return Mark(anchor=Anchor(anchor.snapshot, earlier=anchor.earlier if mark.at_anchor else None, broken_off=True))
    return Mark(anchor=Anchor(earlier=mark.trimmed(), broken_off=True))


class _StreamOrder(EpochOrder):
    """`to_load` says which workers' streams aren't at their marks yet."""

    def __init__(self, source: StreamSource, marks: list[Mark], to_load: list[bool], turn: int = 0) -> None:
        self._source, self._marks, self._to_load, self.turn = source, marks, to_load, turn
        self._start = [mark if load else Mark() for mark, load in zip(marks, to_load)]
        self._failures = [{failure[0]: failure for failure in mark.failures} for mark in marks]
        self._live: Cursor | None = None
        self._started = False
        self._next = 0
        self.exhausted = all(mark.ended for mark in marks)
        self.anew = frozenset(False for mark in marks if mark.batches)
        # Until the streams that are read again have passed their checks, each worker gets just one task.
        is_in_doubt = any(mark.batches and not (mark.ended or mark.anchor.batches) for mark in marks)
        self._limit = sum(not mark.ended for mark in marks) if is_in_doubt else None
        self.reads_alone = _IDLE in marks
        self._tells_first = False  # the first worker has yet to hear of that
        self._ends: dict[int, UnsplitEvidence] = {}

    def number_of(self, task: Task) -> int:
        return sum(mark.batches for mark in self._marks) - 1

    def mark_for(self, worker: int) -> Mark:
        return self._start[worker]

    def connect(self, submit: Callable[[int, Task], None]) -> None:
        self._started = True

    def pull(self) -> Task | None:
        if self._next == self._limit:
            return None
        task = Task(self._next, 0, READ_ALONE if self._tells_first else None)
        self._tells_first = False
        task.wants_snapshot, self._next = self.saving, self._next + 1
        return task

    def check_start(self, preview: Preview, may_be_shorter: bool) -> None:
        if self._limit is not None:
            self._check_resume(preview(lambda tasks: False), may_be_shorter)
        elif len(self._marks) > 1 and not any(mark.batches or mark.ended for mark in self._marks):
            self._look_for_repeats(preview)

    def _look_for_repeats(self, preview: Preview) -> None:
        workers, out_of_order = len(self._marks), () if self._source.options.in_order else (ends_evidence, _PATIENCE)
        tasks = preview(lambda tasks: are_all_alike(tasks, workers) is not None, *out_of_order)
        if not are_all_alike(tasks, workers):
            return
        self._limit = self._next
        tasks, self._limit = preview(lambda tasks: False), None
        # The first worker may have read ahead to a part of the stream that does split itself.
        if any(task.reply and task.reply.notes and task.reply.notes.has_asked for task in tasks):
            return
        for reply in (task.reply for task in tasks if task.worker and task.reply is not None):
            discard(reply)
            reply.outcome, reply.notes = Outcome.ENDED, None
        self._marks[1:] = self._start[1:] = [_IDLE] * (workers - 1)
        self.reads_alone = self._tells_first = True

    def _check_resume(self, tasks: list[Task], may_be_shorter: bool) -> None:
        notes = {task.worker: task.reply and task.reply.notes for task in tasks}
        causes = {worker: each.anew for worker, each in notes.items() if each and each.anew}
        if set(causes.values()) == {RestartCause.TOO_SHORT} and not may_be_shorter:
            raise ValueError(
                "The stream ended before the position of the loaded state. To start the epoch anew, call set_epoch() "
                "instead of loading the state."
            )
        if causes:
            warn(_ANEW)
        self.anew = frozenset(worker in causes for worker, mark in enumerate(self._start) if mark.batches)
        for worker in causes:
            self._marks[worker], self._failures[worker] = Mark(anchor=self._start[worker].anchor), {}
        self._limit = None

    def delivered(self, task: Task, notes: Notes | None) -> None:
        self._advance(task.worker, notes, 1, (task.worker + 1) % len(self._marks))

    def ended(self, task: Task, notes: Notes | None) -> None:
        if (unasked := evidence_of(task)) is not None:
            self._ends[task.worker] = unasked
        self._advance(task.worker, notes, 0, self.turn)

    def remark(self) -> tuple[str, bool]:
        if self.reads_alone or len(self._ends) < len(self._marks):
            return ONE_READS * self.reads_alone, False
        are_even = len({mark.batches for mark in self._marks}) == 1 and self._marks[0].batches > 0
        return EACH_READ.format(len(self._marks)), are_even and not any(end.may_be_split for end in self._ends.values())

    def _advance(self, worker: int, notes: Notes | None, batches: int, turn: int) -> None:
        old, marks, exhausted = self._marks[worker], self._marks, self.exhausted
        mark = Mark(old.batches + batches, *((notes and notes.mark) or old)[1:])
        if notes is not None:
            if not old.batches and (earlier := mark.anchor.earlier):  # the worker may not know where it had started
                earlier = earlier._replace(anchor=old.anchor._replace(earlier=None))
                mark = mark._replace(anchor=mark.anchor._replace(earlier=earlier))
            self._live = notes.live
            self._failures[worker].update((failure[0], failure) for failure in notes.failures)
            exhausted = mark.ended and all(other.ended for other in marks[:worker] + marks[worker + 1 :])
        marks[worker], self.exhausted, self.turn = mark, exhausted, turn

    def position(self, fresh: bool = False) -> Position:
        marks = []
        for mark, failures in zip(self._marks, self._failures):
            passed = () if mark.ended else tuple(each for each in failures.values() if each[0] <= mark.batches)
            mark = mark._replace(failures=passed)
            marks.append(self._live.freshened(mark) if fresh and self._live else mark)
        return Position(self.exhausted, streams=tuple(marks), turn=self.turn)

    def left_over(self, workers: int) -> tuple[list[Mark], list[bool]]:
        """Where the same copies of the stream stand for their next pass, and which still have to be put there."""
        if len(self._marks) != workers:
            return [Mark()] * workers, [False] * workers
        if not stateful.carries_state(self._source.dataset):
            return [_IDLE if mark == _IDLE else Mark() for mark in self._marks], [m == _IDLE for m in self._marks]
        unloaded = [mark.ended for mark in self._start] if self._started else self._to_load
        return [_after(mark) for mark in self.position(fresh=True).streams], unloaded
