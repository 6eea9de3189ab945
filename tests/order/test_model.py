"""Random programs, each run twice: unbroken, and with saves, loads, kills and interrupts thrown in."""

import contextlib
import itertools
import json
import os
import random
import signal
import sys

import kinds
import pytest
from support import Made, descendants, fields_of

import loaderpool
from loaderpool import Feed, Loader

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*never asks which worker", "ignore:.*came after it"
)


class Seasons(Made):
    season = -1

    def set_epoch(self, epoch):
        self.season = epoch

    def __getitem__(self, index):
        return drawn(index), self.season


def drawn(index):
    return index, random.getrandbits(30), int(loaderpool.rng().integers(2**30))


def sampled(kind, **options):
    return lambda: {"dataset": Seasons(9), "sampler": kind(), "batch_size": 2, **options}


def streamed(kind):
    return lambda: {"dataset": kind(), "batch_size": 2}


STREAMS = "StartsOver GoesOn Reshuffles OwnIterator StateInIterator Stateless"
SAMPLERS = f"{STREAMS} DrawsAsItGoes OwnGenerator ByEpoch ByPrivateEpoch CountsEpochs"
SOURCES = {
    "own order": lambda: {"dataset": Seasons(9), "batch_size": 2, "shuffle": True},
    "shard": lambda: {"dataset": Seasons(19), "batch_size": 2, "shuffle": True, "shard": (1, 2)},
    **{name: sampled(getattr(kinds, name)) for name in SAMPLERS.split()},
    "whole batches": sampled(kinds.OwnGenerator, batch_size=3),
    "dropped tail": sampled(kinds.Reshuffles, drop_last=True),
    "unbatched": sampled(kinds.GoesOn, batch_size=None),
    "wrapped": lambda: {"dataset": Seasons(9), "batch_sampler": kinds.Pairs(kinds.StartsOver())},
    "wrapped, goes on": lambda: {"dataset": Seasons(9), "batch_sampler": kinds.Pairs(kinds.GoesOn())},
    "feed": lambda: {"dataset": Feed(kinds.StartsOver, drawn), "batch_size": 2},
    **{f"stream: {name}": streamed(getattr(kinds, name)) for name in STREAMS.split()},
}


WORKERS = [{}, {"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
PID = os.getpid()


class Program:
    """`faults` is None for the unbroken run."""

    def __init__(self, source, faults, workers):
        self.source, self.faults, self.workers = source, faults, workers
        self.is_stream, self.helpers = source.startswith("stream"), descendants()
        self.loader = self.build()

    def build(self):
        # A stream's batches depend on its workers. Nothing else's may.
        workers = self.workers if self.is_stream or not self.faults else self.faults.choice(WORKERS)
        self.may_kill = bool(self.faults and workers and not self.is_stream and self.source != "feed")
        restarts = {"max_restarts": 99} if self.may_kill else {}
        return Loader(**SOURCES[self.source](), seed=5, collate_fn=repr, **workers, **restarts)

    def resume(self):
        state = json.loads(json.dumps(self.loader.state_dict()))
        self.loader.close()
        self.loader = self.build()
        self.loader.load_state_dict(state)
        assert self.loader.state_dict() == state

    def chance(self, share):
        return self.faults is not None and self.faults.random() < share

    def open(self, interrupted):
        """Iterates after a load. Ctrl-C may come while the epoch opens, and then the program tries again."""

        def stop(frame, event, _):
            opening = frame.f_code.co_name in ("begin", "load_state_dict", "_repeat")
            if opening and os.getpid() == PID and self.chance(0.5):
                raise KeyboardInterrupt

        iterator = iter(self.loader)
        if interrupted:
            usual = sys.gettrace()
            sys.settrace(stop)
            try:
                return itertools.chain(list(itertools.islice(iterator, 1)), iterator)
            except KeyboardInterrupt:
                iterator = iter(self.loader)
            finally:
                sys.settrace(usual)
        return iterator

    def epoch(self, name, late, count, length=0, next_name=None):
        """Breaks after `count` batches, unless that is None. `length` is how many the unbroken run got."""
        if name is not None and not late:
            self.loader.set_epoch(name)
        iterator, seen = iter(self.loader), []
        if name is not None and late:
            self.loader.set_epoch(name)
        while len(seen) != count:
            if self.may_kill and self.chance(0.1) and (workers := descendants() - self.helpers):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(min(workers), signal.SIGKILL)
            if len(seen) < length and (seen or name is None or not late) and self.chance(0.3):
                self.resume()
                iterator = self.open(interrupted=self.chance(0.3))
            if (batch := next(iterator, None)) is None:
                break
            seen.append(batch)
        del iterator
        # Naming the finished epoch of a loaded state gives no batches, by design.
        if count is None and self.chance(0.5) and next_name != fields_of(self.loader)["epoch"]:
            self.resume()
        return seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", 3))))
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.sweep(3)
def test_a_broken_run_gives_the_unbroken_runs_batches(source, seed):
    rng = random.Random(f"{source} {seed}")
    workers = rng.choice(WORKERS)
    # Where a persistent worker's stream stands after a break isn't known to the loader, which then says so.
    may_break = not (source.startswith("stream") and "persistent_workers" in workers)
    counts = [None, None, 1, 2, 3, 4, 5] if may_break else [None]
    epochs = [(rng.choice([None, None, rng.randrange(9)]), rng.random() < 0.3, rng.choice(counts)) for _ in range(5)]
    unbroken = Program(source, None, workers)
    with unbroken.loader:
        expected = [unbroken.epoch(*epoch) for epoch in epochs]
    broken = Program(source, rng, workers)
    try:
        for epoch, batches, following in zip(epochs, expected, [*epochs[1:], [None]]):
            assert broken.epoch(*epoch, len(batches), following[0]) == batches, (epochs, epoch)
    finally:
        broken.loader.close()
