"""Cheap batches share calls. That holds none of them back, and loses none."""

import asyncio
import collections
import gc
import itertools
import time

import numpy as np
import pytest
from nodes import stored_bytes
from support import At, Made, eventually, segfault

from loaderpool import Loader, WorkerDiedError
from loaderpool._protocol import Message, Outcome, Reply
from loaderpool.ray import RayCluster
from loaderpool.ray._actor import Actor
from loaderpool.ray._backlog import Backlog
from loaderpool.ray._bundles import MOST_BYTES
from loaderpool.ray._host import Host


def remote(dataset, **options):
    return Loader(dataset, None, seed=0, num_workers=1, cluster=RayCluster(), **options)


def test_no_finished_batch_waits_for_a_slow_one(tmp_path):
    gates = {index: tmp_path / str(index) for index in (620, 621, 645, 700)}

    def make(index):
        """Goes on only when the loop has the batch before."""
        return index if index not in gates or eventually(gates[index].exists, 10) else None

    for expected, index in enumerate(remote(Made(800, make))):
        assert index == expected
        if index + 1 in gates:
            gates[index + 1].touch()
    assert index == 799


@pytest.mark.slow
def test_batches_that_turn_large_are_neither_bundled_nor_read_far_ahead(tmp_path, monkeypatch):
    replies, ask = [], Actor._ask

    def measure(future):
        replies.append(sum(answer.size for answer in future.result()[0]))

    def measuring(actor, method, *arguments):
        future = ask(actor, method, *arguments)
        if method in ("relay", "gather"):
            future.add_done_callback(measure)
        return future

    def make(index):
        (tmp_path / "latest").write_text(f"{index}")
        (tmp_path / "latest").rename(tmp_path / "made")
        return np.zeros(8 if index < 600 else 3 << 20, np.uint8)

    monkeypatch.setattr(Actor, "_ask", measuring)
    for index, _ in enumerate(itertools.islice(remote(Made(9999, make)), 740)):
        time.sleep(0.03 * (index > 550))
        ahead = int((tmp_path / "made").read_text()) - index
    assert ahead < 20 and 3 << 20 < max(replies) < 12 << 20


def test_few_batches_are_made_ahead_when_they_turn_large(tmp_path):
    def make(index):
        if index < 600:
            return np.zeros(8, np.uint8)
        (tmp_path / str(index)).touch()
        return np.full(8 << 20, index % 256, np.uint8)

    batches = iter(remote(Made(740, make)))
    assert sum(1 for _ in itertools.islice(batches, 600)) == 600
    # About a hundred tasks have been sent, and the loop stands still.
    assert not eventually((tmp_path / "625").exists, 2)
    for index, batch in enumerate(batches, 600):
        assert batch[-1] == index % 256 and not (tmp_path / str(index + 25)).exists()
    assert index == 739


@pytest.mark.slow
def test_batches_that_turn_large_can_be_kept_and_their_epoch_left():
    dataset = Made(700, lambda index: np.full(2 << 20 if index >= 600 else 8, index % 256, np.uint8))
    with remote(dataset, persistent_workers=True, timeout=30) as loader:
        for count in 605, 700:
            assert [batch[-1] for batch in list(itertools.islice(loader, count))] == [i % 256 for i in range(count)]


def test_a_full_backlog_has_room_once_a_reply_is_dropped_or_the_loop_waits():
    async def check():
        backlog = Backlog()
        (answer := Message(Outcome.BATCH)).size = MOST_BYTES
        replies = [backlog.add(answer).follow(Reply(0, Outcome.BATCH)) for _ in range(4)]
        for free in lambda: setattr(backlog, "is_awaited", True), replies.clear:
            room = asyncio.create_task(backlog.room())
            assert not (await asyncio.wait([room], timeout=0.03))[0]
            free()
            await asyncio.wait_for(room, 20)

    asyncio.run(check())


def test_a_full_part_waits_for_no_later_batch(monkeypatch):
    async def first_part():
        host, loop = Host(), asyncio.get_running_loop()
        host._owed[0] = owed = collections.deque(loop.create_future() for _ in range(3))
        for future in owed[0], owed[1]:
            future.set_result(Message(Outcome.BATCH, body=bytes(MOST_BYTES // 2)))
        try:
            return await asyncio.wait_for(host.gather(0), 20)
        finally:
            await host.stop()

    monkeypatch.setattr("loaderpool.ray._host.LONGEST_HOLD", 100)
    answers, more = asyncio.run(first_part())
    assert len(answers) == 2 and more


@pytest.mark.slow
def test_closing_between_the_parts_of_a_bundle_frees_the_store():
    dataset = Made(800, lambda index: np.zeros(5 << 20 if 600 <= index < 680 else 4, np.uint8))
    gc.disable()
    try:
        for _ in range(2):
            with remote(dataset, persistent_workers=True) as loader:
                assert sum(1 for _ in itertools.islice(loader, 611)) == 611
            assert eventually(lambda: not stored_bytes(), 20)
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [8, 200_000])
@pytest.mark.slow
def test_a_crash_in_the_next_epoch_leaves_this_one_whole(size):
    calls = [0]

    def make(index):
        calls[0] += 1
        return segfault() if calls[0] == 301 else np.zeros(size, np.uint8)

    with remote(Made(300, make), persistent_workers=True, overlap_epochs=True) as loader:
        assert sum(1 for _ in loader) == 300
        with pytest.raises(WorkerDiedError, match="while loading sample 0"):
            list(loader)


@pytest.mark.slow
def test_a_restart_makes_no_finished_batch_again(tmp_path):
    def record(index):
        with open(tmp_path / "made", "a") as file:
            print(index, file=file)
        return np.full(25_000, index)

    batches = remote(Made(500, At(417, segfault, tmp_path / "once", record)), max_restarts=1)
    assert [batch[0] for batch in batches] == list(range(500))
    assert (tmp_path / "made").read_text().split() == [str(index) for index in range(500)]
