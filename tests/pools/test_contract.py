"""What the pipeline relies on, for every pool. A new pool is one more `row`, as in tests/cluster."""

import multiprocessing
import time

import numpy as np
import pytest
from support import METHODS, At, Made, assert_same, fail, noisy

from loaderpool import default_collate
from loaderpool._batch import SlabCache
from loaderpool._options import Options
from loaderpool._pools import InlinePool, ProcessPool
from loaderpool._protocol import EpochStart, Outcome, Role, Task, WorkerSpec
from loaderpool._random import KeyedSeeds

POOLS = {
    "inline": (InlinePool, {}),
    **{
        method: (
            lambda: ProcessPool(SlabCache()),
            {"num_workers": 2, "multiprocessing_context": multiprocessing.get_context(method)},
        )
        for method in METHODS
    },
}


class Running:
    def __init__(self, row, dataset, role=Role.INDEXED):
        make, extra = row
        self.options = Options(batch_size=2, collate_fn=default_collate, **extra)
        self.pool, self.last = make(), self.options.makers - 1
        self.pool.start([WorkerSpec(id_, role, dataset, self.options, True, False) for id_ in range(self.last + 1)])

    def begin(self, epoch=0, **changes):
        start = EpochStart(KeyedSeeds(0, epoch, 0, False), self.options.followed() | changes)
        self.pool.begin([start] * (self.last + 1))

    def submit(self, number, indices=None, worker=0):
        self.pool.submit(worker, Task(number, 2 * number, indices, indices))

    def replies(self, count):
        found, deadline = [], time.monotonic() + 60
        while len(found) < count:
            assert time.monotonic() < deadline
            found += self.pool.inbox.collect(self.pool.inbox.wait(0.1))
        return found


@pytest.fixture(params=POOLS)
def row(request):
    return POOLS[request.param]


@pytest.fixture
def running(row):
    started = []

    def running(*arguments):
        started.append(Running(row, *arguments))
        started[-1].begin()
        return started[-1]

    yield running
    for each in started:
        each.pool.close()
        assert each.pool.closed
        each.pool.close()


def test_tasks_are_answered_in_order_and_an_error_spoils_only_its_own(running):
    run = running(Made(9, At(3, fail)))
    for number in range(3):
        run.submit(number, [2 * number, 2 * number + 1], run.last)
    first, failed, third = replies = run.replies(3)
    assert [(reply.worker, reply.number) for reply in replies] == [(run.last, number) for number in range(3)]
    assert (first.outcome, first.samples, first.open().tolist(), third.open().tolist()) == (
        Outcome.BATCH,
        2,
        [0, 1],
        [4, 5],
    )
    assert failed.outcome == Outcome.FAILED and "sample 3" in failed.open().__notes__[0]
    assert run.pool.inspect(run.last).worker == run.last and run.pool.inspect(run.last).pid > 0


def test_a_keyed_task_gives_the_same_batch_in_every_pool(running):
    run, reference = running(Made(9, noisy)), Running(POOLS["inline"], Made(9, noisy))
    reference.begin()
    for each in run, reference:
        each.submit(1, [7, 2], each.last)
    batch = run.replies(1)[0].open()
    assert_same(batch, reference.replies(1)[0].open())
    assert batch.flags.writeable and len(np.unique(batch)) == batch.size


def test_a_new_epoch_drops_old_replies_and_brings_changed_options(running):
    run = running(Made(9, At(3, fail)))
    run.submit(0, [0, 1])
    run.begin(1, max_skips=1)
    run.submit(0, [2, 3])
    (reply,) = run.replies(1)
    assert reply.open().tolist() == [2] and list(reply.notes.skipped) == [1]


def test_a_stream_says_when_it_has_ended(running):
    run = running(range(2), Role.STREAM)
    for number in range(3):
        run.submit(number)
    assert [reply.outcome for reply in run.replies(3)] == [Outcome.BATCH, Outcome.ENDED, Outcome.ENDED]


def test_waking_ends_a_wait(running):
    inbox, started = running(Made(1)).pool.inbox, time.monotonic()
    inbox.wake()
    assert inbox.collect(inbox.wait(30)) == [] and time.monotonic() - started < 20


def test_a_worker_either_cannot_be_killed_or_is_reported_and_replaced(running):
    run = running(Made(9))
    if died := run.pool.kill(0, 10):
        run.submit(0, [0, 1])
        assert run.replies(1)[0].outcome == Outcome.DIED and run.pool.exit_of(0).signal == 9
        start = EpochStart(KeyedSeeds(0, 0, 0, False), {})
        run.pool.replace(WorkerSpec(0, Role.INDEXED, Made(9), run.options, True, False), start)
    else:
        run.submit(0, [0, 1])
    assert run.replies(1)[0].open().tolist() == [0, 1] and died == bool(run.options.num_workers)
