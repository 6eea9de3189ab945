"""Where a loader is: it opens each epoch, afresh or from a state, and gives the state at any moment."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from loaderpool._common import EpochStart, Mark, Seeds, stateful, warn

from . import formats
from .checkpoint import Checkpoint, Identity, Position
from .epochs import EpochCounter, Upcoming
from .fit import fit, identify
from .randomness import Randomness
from .rng_log import RngLog
from .sampler_chain import SamplerChain
from .source import EpochOrder, Opening, Source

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
    settings: dict[tuple[int, str], int]  # the samplers', as the epoch opened
    # The same, and the counter's next epoch, as they were left once it had opened.
    left_settings: dict[tuple[int, str], int] | None = None
    left_next: Upcoming | None = None

    @property
    def any_worker(self) -> bool:
        """Whether a batch is the same whichever worker makes it."""
        return self.seeds.repeatable and self.source.any_worker

    def start_for(self, worker: int) -> EpochStart:
        # A worker that told a shared epoch late would undo what the user has set since.
        told = self.upcoming.tell_workers and not stateful.is_from_hugging_face(self.source.dataset)
        options, tell = self.source.options, self.dataset_epoch if told else None
        # Otherwise an abandoned task still has to make its draws, or take its items, as it would in torch.
        drops_earlier = self.any_worker and worker < options.makers
        named = tell is not None and self.upcoming.named
        return EpochStart(self.seeds, options.followed(), tell, named, drops_earlier, self.order.mark_for(worker))

    def following(self) -> "OpenEpoch":
        """The next epoch if the user changes nothing, for a source that computes ahead."""
        source, upcoming, make_log = (
            self.source,
            Upcoming(self.upcoming.epoch + 1),
            partial(self.randomness.log, self.source),
        )
        seeds, order = self.randomness.open(
            source,
            upcoming,
            None,
            lambda log: source.open(Opening(upcoming.epoch, log, make_log, None, None, None, False)),
        )
        return replace(self, upcoming=upcoming, seeds=seeds, order=order, size=source.size())

    @cached_property
    def _identity(self) -> Identity:
        return identify(self.source, self.randomness, self.size)

    def checkpoint(self) -> Checkpoint:
        if self.upcoming.resumed and self.upcoming.resumed.position.finished:
            return self.upcoming.resumed
        position, identity = self.order.position(), self._identity
        if self.source.size() != (identity.grown_to or self.size):
            identity = identify(self.source, self.randomness, self.size)
        position = replace(position, draws=self.randomness.save(self.source, position.draws))
        base_seed = None if self.seeds.repeatable else self.seeds.base
        return Checkpoint(identity, self.upcoming.epoch, self.sampler_epoch, self.dataset_epoch, base_seed, position)


class Tracker:
    """A copy of one goes on with the next epoch."""

    def __init__(self, counter: EpochCounter | None = None) -> None:
        self.counter = counter or EpochCounter()
        self._current: OpenEpoch | None = None
        self._saving = self._warned_unsaved = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (copy.copy(self.counter),)

    def upcoming(self, samplers: SamplerChain) -> Upcoming:
        if self._current and self._current.order.finished and self.counter.next.loaded is None:
            self.counter.completed = self._current.upcoming.epoch
        if self._current and self._current.order.moved_sampler_epoch:
            self.counter.accept(samplers)
        return self.counter.upcoming(samplers)

    @contextmanager
    def opening(self, source: Source, randomness: Randomness, running: Seeds | None) -> Iterator[OpenEpoch]:
        """Opens the next epoch. If that or the block fails, the same epoch and position are still next.

        `running` are the seeds of workers that have served an epoch already.
        """
        samplers, counter = source.samplers, self.counter
        if loaded := self.upcoming(samplers).loaded:
            randomness = randomness.after(loaded)
        make_log = partial(randomness.log, source)
        with counter.opening(samplers) as upcoming:
            previous = self._current.order if self._current else None
            if loaded is not None:
                set_back = upcoming.epoch < loaded.epoch and upcoming.epoch != loaded.next_epoch
                if set_back:
                    warn(_SET_BACK.format(loaded.epoch, upcoming.epoch))
                source.catch_up(loaded, not loaded.position.finished and (set_back or bool(upcoming.resumed)), make_log)
            elif previous is not None:
                previous.take_back_prefetch()
            samplers.enter(upcoming.epoch)
            size = upcoming.resumed.identity.size if upcoming.resumed else source.size()
            about = size, counter.sampler_epoch(samplers), counter.dataset_epoch(source.dataset), samplers.settings()

            def open_order(log: RngLog) -> EpochOrder:
                before = None if loaded else previous
                return source.open(
                    Opening(upcoming.epoch, log, make_log, loaded, upcoming.resumed, before, not running)
                )

            seeds, order = randomness.open(source, upcoming, running, open_order)
            epoch = OpenEpoch(source, randomness, upcoming, seeds, order, *about)
            epoch.order.saving = self._saving
            self._current = epoch  # even if the block fails, since only it knows where the sampler was before
            yield epoch
        epoch.left_settings, epoch.left_next = samplers.settings(), counter.next

    def confirm(self, epoch: OpenEpoch) -> bool:
        """Before its first batch: whether `epoch` is still the one that the user wants, and as they want it."""
        samplers, counter, opened = epoch.source.samplers, self.counter, epoch.upcoming
        if epoch is not self._current:
            return True
        upcoming, settings = counter.upcoming(samplers), samplers.settings()
        if upcoming is epoch.left_next and settings != epoch.left_settings:
            # A sampler keeps its epoch under a name of its own.
            changed = [
                value for key, value in settings.items() - (epoch.left_settings or {}).items() if "epoch" in key[1]
            ]
            counter.name(samplers, max(changed[0], 0) if changed else opened.epoch)
            return False
        if upcoming is not epoch.left_next and upcoming is not opened:
            same = upcoming.epoch == opened.epoch and upcoming.loaded is opened.loaded and settings == epoch.settings
            if not same or counter.dataset_epoch(epoch.source.dataset) != epoch.dataset_epoch:
                return False
            epoch.upcoming = replace(upcoming, tell_workers=opened.tell_workers)
            epoch.sampler_epoch = counter.sampler_epoch(samplers)
        counter.next = epoch.left_next = Upcoming(opened.epoch + 1)
        return True

    def give_back(self, epoch: OpenEpoch) -> None:
        """It failed before it delivered anything, so it is next again."""
        if self.counter.next is epoch.left_next:
            self.counter.next = epoch.upcoming

    def state(
        self, samplers: SamplerChain, dataset: Any, describe: Callable[[], tuple[Source, Randomness]], asked: bool
    ) -> dict[str, Any]:
        """`asked` is false where a framework takes a state for every batch, whether it saves any or not."""
        upcoming, current = self.upcoming(samplers), self._current
        checkpoint = upcoming.loaded or (current.checkpoint() if current else None)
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
        checkpoint = checkpoint or self._before(upcoming, *describe())
        if asked and checkpoint.position.under_way and current is not None:
            self._saving = current.order.saving = True
        if asked and checkpoint.identity.kind == "map" and not self._warned_unsaved and stateful.has_state(dataset):
            self._warned_unsaved = True
            warn(
                f"The state_dict() of {type(dataset).__name__} is not part of the loader's state, since each worker "
                "has its own copy of a map-style dataset. Save and load it yourself if its samples depend on it."
            )
        position = checkpoint.position
        position = replace(position, mark=_savable(position.mark), streams=tuple(map(_savable, position.streams)))
        return formats.to_dict(replace(checkpoint, position=position))

    def _before(self, upcoming: Upcoming, source: Source, randomness: Randomness) -> Checkpoint:
        position: Position = source.position_before(randomness.log(source, upcoming.epoch, {}))
        position = replace(position, draws=randomness.save(source, position.draws))
        epochs = self.counter.sampler_epoch(source.samplers), self.counter.dataset_epoch(source.dataset)
        return Checkpoint(identify(source, randomness, source.size()), upcoming.epoch, *epochs, None, position)

    def load(self, saved: Checkpoint, source: Source, randomness: Randomness) -> None:
        """Raises before it changes anything."""
        checkpoint = fit(saved, source, randomness)
        self.counter.load(source.samplers, source.dataset, checkpoint)
        randomness.load(checkpoint)


def _savable(mark: Mark) -> Mark:
    if mark.snapshot is None or mark.snapshot.text is not None:
        return mark
    warn(
        f"The state_dict() of the loader's sampler or stream can't be saved: {mark.snapshot.problem}. A resume will "
        "have to read it again from the start."
    )
    return mark._replace(snapshot=None, snapshot_at=Mark().snapshot_at)
