"""Where a loader is: it opens each epoch, afresh or from a state, and gives the state at any moment.

| An epoch               | When                  | Method          | What can happen                                  |
|------------------------|-----------------------|-----------------|--------------------------------------------------|
| opens                  | Usually in `iter()`   | `opening`       | If that fails, it is still next                  |
| is confirmed           | In the first `next()` | `confirm`       | It reopens if the user has since chosen another  |
| has its resume checked | Then                  | `resume_stands` | If one worker started anew, all do               |
| is used up             | Then                  | `after_first`   | With no batch or batch's error, it is next again |
| is current again       | After an inner pass   | `follow`        | States are of this epoch once more               |
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from loaderpool._compat import Known
from loaderpool._datasets import tell_dataset
from loaderpool._errors import WarnOnce, warn
from loaderpool._marks import Anchor, Mark, stateful
from loaderpool._protocol import EpochStart
from loaderpool._random import Seeds

from . import formats
from .checkpoint import Checkpoint, Identity, Position
from .epochs import EpochCounter, Upcoming
from .fit import fit, identify
from .policy import ResumePolicy
from .randomness import Randomness
from .sampler_chain import SamplerChain
from .source import EpochOrder, LogMaker, Opening, Preview, Source

Describe = Callable[[], tuple[Source, Randomness]]

_SET_BACK = (
    "A state from epoch {0} was loaded, but set_epoch({1}) came after it, so the loader starts epoch {1} from its "
    "beginning. To resume, set the state's epoch."
)


@dataclass
class OpenEpoch:
    source: Source
    randomness: Randomness
    upcoming: Upcoming  # as the counter gave it
    seeds: Seeds
    order: EpochOrder
    size: int | None
    sampler_epoch: int | None
    dataset_epoch: int | None
    left_next: Upcoming | None = None  # the counter's next epoch once this one had opened
    turns: dict[str, int] | None = None  # see EpochStart

    @property
    def any_worker(self) -> bool:
        """Whether a batch is the same whichever worker makes it."""
        return self.seeds.repeatable and self.source.any_worker

    def start_for(self, worker: int) -> EpochStart:
        # A worker that told a shared epoch late would undo what the user has set since.
        told = self.upcoming.tell_workers and not Known.STREAM.includes(self.source.dataset)
        options, tell = self.source.options, self.dataset_epoch if told else None
        # Otherwise an abandoned task still has to make its draws, or take its items, as it would in torch.
        drops_earlier = self.any_worker and worker < options.makers
        named = tell is not None and self.upcoming.named
        mark, alone = self.order.mark_for(worker), self.order.reads_alone
        seeds, number = self.seeds if worker < options.makers else self.seeds.of_all_ranks(), self.upcoming.epoch
        return EpochStart(seeds, options.followed(), tell, named, drops_earlier, mark, alone, self.turns, number)

    def following(self) -> "OpenEpoch":
        """The next epoch if the user changes nothing, for a source that computes ahead."""
        source, upcoming = self.source, Upcoming(self.upcoming.epoch + 1)
        seeds, order = self.randomness.open(
            source,
            upcoming,
            None,
            lambda logs: source.open(Opening(upcoming.epoch, None, logs, None, None, None, False)),
        )
        return replace(self, upcoming=upcoming, seeds=seeds, order=order, size=source.size(), turns=None)

    @cached_property
    def _identity(self) -> Identity:
        return identify(self.source, self.randomness, self.size)

    def checkpoint(self, fresh: bool, sampler_counts: bool) -> Checkpoint:
        if self.upcoming.resumed and self.upcoming.resumed.position.finished:
            return self.upcoming.resumed
        position, identity = self.order.position(fresh), self._identity
        if self.source.size() != (identity.grown_to or self.size):
            identity = identify(self.source, self.randomness, self.size)
        position = _with_global_generators(position, self.source, self.randomness)
        base_seed = None if self.seeds.repeatable else self.seeds.base
        epochs = self.upcoming.epoch, self.sampler_epoch, self.dataset_epoch
        return Checkpoint(identity, *epochs, base_seed, position, None, sampler_counts)


def _with_global_generators(position: Position, source: Source, randomness: Randomness) -> Position:
    more = randomness.save(source, position)
    return replace(position, generators=position.generators | more) if more else position


class Tracker:
    """A copy of one goes on with the next epoch."""

    def __init__(self, counter: EpochCounter | None = None) -> None:
        self.counter = counter or EpochCounter()
        self.policy = ResumePolicy()
        self._current: OpenEpoch | None = None
        self._saving = False
        self._warn_once = WarnOnce()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (copy.copy(self.counter),)

    def upcoming(self, samplers: SamplerChain) -> Upcoming:
        if self._current and self._current.order.finished and self.counter.next.loaded is None:
            self.counter.last_whole = self._current.sampler_epoch
        if self._current and self._current.order.moved_sampler_epoch:
            self.counter.accept(samplers)
        if self._current and samplers.deals_mix and self.counter.next.loaded is None:
            self.counter.unused = self._current.upcoming.epoch + self._current.order.finished
        return self.counter.upcoming(samplers)

    @contextmanager
    def opening(self, source: Source, randomness: Randomness, running: Seeds | None) -> Iterator[OpenEpoch]:
        """Opens the next epoch. If that or the block fails, the same epoch and position are still next.

        `running` are the seeds of workers that have served an epoch already.
        """
        samplers, counter, current = source.samplers, self.counter, self._current
        if loaded := self.upcoming(samplers).loaded:
            randomness = randomness.after(loaded)
        if current and samplers.deals_mix and counter.next is current.left_next:
            counter.next = Upcoming(counter.unused)
        with counter.opening(samplers) as upcoming:
            previous = current.order if current and not loaded else None
            if previous is not None:
                previous.take_back_prefetch()
            elif loaded is not None:
                if upcoming.epoch < loaded.epoch and upcoming.epoch != loaded.next_epoch:
                    warn(_SET_BACK.format(loaded.epoch, upcoming.epoch))
                # `load` has done this for a state that leads to another epoch, unless that has been opened since.
                is_due = loaded.goes_on or (current is not None and current.upcoming.loaded is loaded)
                if is_due and not (upcoming.resumed and loaded.position.mark.batches):
                    source.leave_at(loaded, partial(randomness.log, source))
            samplers.enter(upcoming.epoch)
            if samplers.mix is not None:
                tell_dataset(samplers.mix, upcoming.epoch)
            size = upcoming.resumed.identity.size if upcoming.resumed else source.size()
            sampler_epoch, dataset_epoch = counter.sampler_epoch(samplers), counter.dataset_epoch(source.dataset)

            def open_order(make_log: LogMaker) -> EpochOrder:
                return source.open(
                    Opening(upcoming.epoch, sampler_epoch, make_log, loaded, upcoming.resumed, previous, not running)
                )

            seeds, order = randomness.open(source, upcoming, running, open_order)
            epoch = OpenEpoch(source, randomness, upcoming, seeds, order, size, sampler_epoch, dataset_epoch)
            epoch.order.saving = self._saving
            self._current = epoch  # even if the block fails, since only it knows where the sampler was before
            yield epoch
        epoch.left_next = counter.next

    def confirm(self, epoch: OpenEpoch) -> bool:
        """Before its first batch: whether `epoch` is still the one that the user wants, and as they want it."""
        source, counter, opened = epoch.source, self.counter, epoch.upcoming
        if epoch is not self._current:
            return True
        upcoming = counter.upcoming(source.samplers)
        if upcoming is not epoch.left_next and upcoming is not opened:
            now = upcoming.epoch, counter.sampler_epoch(source.samplers), counter.dataset_epoch(source.dataset)
            if now != (opened.epoch, epoch.sampler_epoch, epoch.dataset_epoch) or upcoming.loaded is not opened.loaded:
                return False
            epoch.upcoming = replace(upcoming, tell_workers=opened.tell_workers)
        counter.next = epoch.left_next = Upcoming(opened.epoch + 1)
        return True

    def resume_stands(self, epoch: OpenEpoch, preview: Preview) -> bool:
        """Whether a resume stands. If only some workers or ranks had to start anew, the rest are to do so too."""
        epoch.order.check_start(preview, may_be_shorter=self.policy.tolerant)
        anew, resumed = epoch.order.anew, epoch.upcoming.resumed
        if True not in self.policy.agree(anew) or False not in anew or resumed is None:
            return True
        mark = Mark(anchor=Anchor(start=resumed.position.mark.anchor.start))
        resumed = replace(resumed, position=Position(mark=mark))
        epoch.upcoming = replace(epoch.upcoming, loaded=resumed, resumed=resumed)
        return False

    def follow(self, epoch: OpenEpoch) -> None:
        """The loop has taken a batch of it, as of an outer pass after an inner one."""
        self._current, epoch.order.saving = epoch, self._saving

    def after_first(self, epoch: OpenEpoch, answered: bool) -> None:
        """An epoch that failed before it delivered anything is next again."""
        if answered:
            self.counter.note_pass(epoch.upcoming, epoch.sampler_epoch)
        elif self.counter.next is epoch.left_next:
            self.counter.next = epoch.upcoming

    def checkpoint(self, samplers: SamplerChain, dataset: Any, describe: Describe, fresh: bool) -> Checkpoint:
        upcoming, current = self.upcoming(samplers), self._current
        checkpoint = upcoming.loaded or (current.checkpoint(fresh, self.counter.sampler_counts) if current else None)
        # A newly named epoch waits while one is under way, and otherwise is what comes next.
        if (
            checkpoint
            and upcoming.named
            and not upcoming.resumed
            and not (current and current.upcoming is upcoming)
            and (upcoming.loaded or not checkpoint.position.under_way)
        ):
            follows = checkpoint.position.finished and upcoming.epoch == checkpoint.epoch + 1
            checkpoint = replace(
                checkpoint,
                next_epoch=None if follows else upcoming.epoch,
                dataset_epoch=self.counter.dataset_epoch(dataset),
                position=replace(checkpoint.position, next_sampler_epoch=self.counter.sampler_epoch(samplers)),
            )
        return checkpoint or self._before(upcoming, *describe())

    def _before(self, upcoming: Upcoming, source: Source, randomness: Randomness) -> Checkpoint:
        position = _with_global_generators(source.position_before(partial(randomness.log, source)), source, randomness)
        epochs = self.counter.sampler_epoch(source.samplers), self.counter.dataset_epoch(source.dataset)
        return Checkpoint(identify(source, randomness, source.size()), upcoming.epoch, *epochs, None, position)

    def state(self, samplers: SamplerChain, dataset: Any, describe: Describe) -> dict[str, Any]:
        checkpoint, current = (
            self.policy.shown or self.checkpoint(samplers, dataset, describe, fresh=True),
            self._current,
        )
        position, complain = checkpoint.position, self._warn_once
        marks = [_savable(mark, complain) for mark in (position.mark, *position.streams)]
        checkpoint = replace(checkpoint, position=replace(position, mark=marks[0], streams=tuple(marks[1:])))
        if position.under_way and current is not None:
            self._saving = current.order.saving = True
            if problem := current.source.problem_with(checkpoint):
                complain(f"This state will not load. {problem}")
        if checkpoint.identity.kind == "map" and stateful.has_state(dataset):
            complain(
                f"The state_dict() of {type(dataset).__name__} is not part of the loader's state, since each worker "
                "has its own copy of a map-style dataset. Save and load it yourself if its samples depend on it."
            )
        return formats.to_dict(checkpoint)

    def load(self, saved: Checkpoint, source: Source, randomness: Randomness) -> None:
        """A state that doesn't fit raises before anything is changed."""
        checkpoint = fit(self.policy.loading(saved), source, randomness)
        # Now rather than at the next iter(), so that what the program does to its sampler in between stands.
        counted_to = None if checkpoint.goes_on else source.leave_at(checkpoint, partial(randomness.log, source))
        self.counter.load(source.samplers, source.dataset, checkpoint, counted_to)
        randomness.load(checkpoint)
        self.policy.loaded(checkpoint)


def _savable(mark: Mark, complain: Callable[[str], object]) -> Mark:
    anchor = mark.trimmed().anchor
    if (earlier := anchor.earlier) is not None and earlier.anchor.snapshot and earlier.anchor.snapshot.text is None:
        anchor = anchor._replace(earlier=None)
    if anchor.snapshot is not None and anchor.snapshot.text is None:
        complain(
            f"The state_dict() of the loader's sampler or stream can't be saved: {anchor.snapshot.problem}. A resume "
            "will have to read it again from the start."
        )
        anchor = Anchor(start=anchor.start)
    return mark._replace(anchor=anchor)
