"""Streams. Each worker reads its own copy, so a task says no more than "the next batch"."""

from collections.abc import Callable
from dataclasses import replace

from loaderpool._common import Mark, Notes, Pass, Role, Snapshot, Task, plain, stateful, warn

from .checkpoint import Checkpoint, Position
from .source import EpochOrder, Inputs, Opening, Source

# Stands for the state of a persistent worker's stream that was broken off somewhere ahead of the loop.
_UNKNOWN = Snapshot(plain.dumps({"unknown": True}))
_FROM_SCRATCH = "The stream starts as you built it, without what its state_dict() carried over from earlier epochs"


def up_to_date(mark: Mark, live: Pass | None) -> Mark:
    """Without workers the stream is at hand, and a snapshot can wait until it is wanted."""
    return mark.with_snapshot(live.snapshot()) if live is not None and live.resting_at == mark.batches else mark


class StreamSource(Source):
    kind = "stream"
    role = Role.STREAM
    any_worker = False

    @staticmethod
    def accepts(inputs: Inputs) -> bool:
        return inputs.sampler is None

    def fixed_in_epoch(self, saved: Checkpoint) -> list[str]:
        workers = ["num_workers"] * (len(saved.position.streams) != self.options.makers)
        return ["batch_size", "drop_last", "world_size", "rank", *workers]

    def accept(self, saved: Checkpoint) -> Checkpoint:
        position, marks = saved.position, saved.position.streams
        if any(mark.snapshot == _UNKNOWN for mark in marks):
            warn(f"{_FROM_SCRATCH}, in workers that had delivered nothing since a break. Save a few batches later.")
            marks = tuple(mark._replace(snapshot=None) if mark.snapshot == _UNKNOWN else mark for mark in marks)
        carries = not position.under_way and any(mark.snapshot for mark in marks)
        if len(marks) != self.options.makers or (carries and not self.options.keeps_dataset):
            marks = ()
        elif carries and saved.identity.rank != self.rank:
            warn(f"{_FROM_SCRATCH}, since the state is rank {saved.identity.rank}'s. Save a state on each rank.")
            marks = ()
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


def _after(saved: Mark) -> Mark:
    """The start of the pass after a saved one."""
    if saved.snapshot is None or saved.ended or not saved.snapshot_at[0]:
        return Mark(snapshot=saved.snapshot)
    states = saved.snapshot.states()
    kept = "iterable" in states and Snapshot(plain.dumps({"iterable": states["iterable"], "broken_off": True}))
    return Mark(snapshot=kept or None)


class _StreamOrder(EpochOrder):
    """`to_load` says which workers' streams aren't at their marks yet."""

    def __init__(self, source: StreamSource, marks: list[Mark], to_load: list[bool], turn: int = 0) -> None:
        self._source, self._marks, self._to_load, self.turn = source, marks, to_load, turn
        self._start = [mark if load else Mark() for mark, load in zip(marks, to_load)]
        self._failures = [{failure[0]: failure for failure in mark.failures} for mark in marks]
        self._live: Pass | None = None
        self._started = False
        self._next = 0
        self.exhausted = all(mark.ended for mark in marks)

    def number_of(self, task: Task) -> int:
        return sum(mark.batches for mark in self._marks) - 1

    def mark_for(self, worker: int) -> Mark:
        return self._start[worker]

    def connect(self, submit: Callable[[int, Task], None]) -> None:
        self._started = True

    def pull(self) -> Task:
        task = Task(self._next)
        task.wants_snapshot, self._next = self.saving, self._next + 1
        return task

    def delivered(self, task: Task, notes: Notes | None) -> None:
        self._advance(task.worker, notes, 1, (task.worker + 1) % len(self._marks))

    def ended(self, task: Task, notes: Notes | None) -> None:
        self._advance(task.worker, notes, 0, self.turn)

    def _advance(self, worker: int, notes: Notes | None, batches: int, turn: int) -> None:
        old, marks, exhausted = self._marks[worker], self._marks, self.exhausted
        mark = Mark(old.batches + batches, *((notes and notes.mark) or old)[1:])
        if notes is not None:
            self._live = notes.live
            self._failures[worker].update((failure[0], failure) for failure in notes.failures)
            exhausted = mark.ended and all(other.ended for other in marks[:worker] + marks[worker + 1 :])
        marks[worker], self.exhausted, self.turn = mark, exhausted, turn

    def position(self) -> Position:
        marks = []
        for mark, failures in zip(self._marks, self._failures):
            passed = () if mark.ended else tuple(each for each in failures.values() if each[0] <= mark.batches)
            marks.append(up_to_date(mark._replace(failures=passed), self._live))
        return Position(self.exhausted, streams=tuple(marks), turn=self.turn)

    def left_over(self, workers: int) -> tuple[list[Mark], list[bool]]:
        """Where the same copies of the stream stand for their next pass, and which still have to be put there."""
        dataset, options = self._source.dataset, self._source.options
        if len(self._marks) != workers or not stateful.has_state(dataset) or stateful.is_from_hugging_face(dataset):
            return [Mark()] * workers, [False] * workers
        if not self._started:
            return [_after(mark) for mark in self._marks], self._to_load
        unloaded = [mark.ended for mark in self._start]
        here = _UNKNOWN if options.num_workers else Pass(dataset).snapshot_between(broken_off=not self.exhausted)
        return [Mark(snapshot=mark.snapshot if mark.ended else here) for mark in self._marks], unloaded
