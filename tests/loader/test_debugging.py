"""`last_batch`, `replay`, and what a person sees at a prompt."""

import bdb
import dataclasses
import os
import random
import time

import numpy as np
import pytest
from support import Made, assert_same, full_text, kill_self

from loaderpool import Feed, Loader, WorkerDiedError, WorkerTimeoutError, get_worker_info, rng


def drawn(index):
    return index, rng().random(), random.random(), np.random.random()


def bad_five(index):
    if index == 5:
        raise KeyError("five")
    return drawn(index)


@pytest.mark.parametrize("shard", [None, (1, 3)])
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_batch_can_be_named_and_made_again(workers, batch_size, shard):
    options = {"seed": 3, "shard": shard, "drop_last": False}
    loader, seen = Loader(Made(51, drawn), batch_size, True, num_workers=workers, **options), []
    assert loader.last_batch is None
    for epoch in range(2):
        for number, batch in enumerate(loader):
            info = loader.last_batch
            assert dataclasses.astuple(info) == (epoch, number, tuple(np.atleast_1d(batch[0]).tolist()))
            state, before = loader.state_dict(), (random.getstate(), np.random.get_state()[1].tolist())
            assert_same(loader.replay(epoch, np.int64(number)), batch)
            assert before == (random.getstate(), np.random.get_state()[1].tolist())
            assert (loader.state_dict(), loader.last_batch) == (state, info)
            seen.append((epoch, number, batch))
    fresh = Loader(Made(51, drawn), batch_size, True, **options)
    for epoch, number, batch in seen:
        assert_same(fresh.replay(epoch, number), batch)
    with pytest.raises(ValueError, match=f"only {len(loader)} batches"):
        fresh.replay(0, len(loader))
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.epoch = 0


def test_skipped_samples_are_not_in_the_last_batch():
    loader = Loader(Made(8, bad_five), 4, num_workers=1, max_skips=1)
    batches = list(loader)
    assert loader.last_batch.indices == (4, 6, 7)
    assert_same(loader.replay(0, 1), batches[1])


class Counting:
    def __iter__(self):
        return iter(range(9))


def test_a_feeds_batches_have_no_indices():
    loader = Loader(Feed(lambda: range(3), int), 2, num_workers=1)
    assert [dataclasses.astuple(loader.last_batch) for _ in loader] == [(0, 0, None), (0, 1, None)]


def test_a_streams_batches_are_numbered_across_a_resume_and_cannot_be_replayed():
    first, second = (Loader(Counting(), 2, seed=0, num_workers=1) for _ in range(2))
    next(iterator := iter(first)), next(iterator)
    second.load_state_dict(first.state_dict())
    assert [dataclasses.astuple(second.last_batch) for _ in second] == [(0, number, None) for number in (2, 3, 4)]
    with pytest.raises(ValueError, match="map-style"):
        second.replay(0, 0)


def test_replay_after_a_resume_with_another_batch_size():
    first, second = (Loader(Made(40, drawn), size, True, seed=0) for size in (3, 5))
    next(iterator := iter(first)), next(iterator)
    second.load_state_dict(first.state_dict())
    for number, batch in enumerate(list(second), 2):
        assert_same(second.replay(0, number), batch)
    with pytest.raises(ValueError, match="another batch size"):
        second.replay(0, 1)


def test_with_a_sampler_only_the_last_batch_is_known():
    loader = Loader(Made(9, drawn), 2, sampler=[4, 2, 7, 1], num_workers=1)
    last = list(loader)[-1]
    assert_same(loader.replay(0, 1), last)
    with pytest.raises(ValueError, match="only the last batch"):
        loader.replay(0, 0)


def test_replay_refuses_a_dataset_whose_own_set_epoch_was_called_since():
    class Hiding(Made):
        def set_epoch(self, epoch):
            self.make, self._epoch = lambda _: epoch, epoch

    loader = Loader(dataset := Hiding(4), 2)
    batches = [(dataset.set_epoch(epoch), list(loader))[1] for epoch in range(2)]
    assert_same(loader.replay(1, 1), batches[1][1])
    with pytest.raises(ValueError, match="In epoch 0 the dataset's"):
        loader.replay(0, 1)


def test_replay_refuses_a_dataset_that_has_changed():
    class Staged(Made):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

    loader = Loader(dataset := Staged(4, lambda index: dataset.epoch), 2)
    for epoch in range(2):
        loader.set_epoch(epoch), list(loader)
    with pytest.raises(ValueError, match="epoch 0 then"):
        loader.replay(0, 0)
    dataset.set_epoch(0)
    list(untold := Loader(dataset, 2)), dataset.set_epoch(1)
    with pytest.raises(ValueError, match="epoch 0 then"):
        untold.replay(0, 0)
    dataset.set_epoch(0)
    assert loader.replay(0, 0).tolist() == [0, 0]
    dataset.size += 1
    with pytest.raises(ValueError, match="length was 4"):
        loader.replay(0, 0)


@pytest.mark.parametrize("seeds_itself", [False, True])
def test_replay_is_exact_with_an_owned_generator_only_if_that_is_seeded_for_each_sample(seeds_itself):
    own = random.Random(0)
    loader = Loader(Made(4, lambda index: (seeds_itself and own.seed(index), own.random())[1]), 2)
    first, _ = loader
    before = own.getstate()
    if seeds_itself:
        assert_same(loader.replay(0, 0), first)
    else:
        with pytest.raises(ValueError, match="draws from own"):
            loader.replay(0, 0)
    assert own.getstate() == before


@pytest.mark.parametrize("sampler", [None, range(8)])
def test_an_error_says_how_to_replay_its_batch(sampler):
    loader = Loader(Made(8, bad_five), 2, sampler=sampler, num_workers=2)
    with pytest.raises(KeyError) as caught:
        list(loader)
    assert "loader.replay(0, 2)" in full_text(caught.value)
    with pytest.raises(KeyError) as again:
        loader.replay(0, 2)
    assert again.traceback[-1].name == "bad_five"


def test_replay_refuses_other_state_that_it_cannot_have():
    with pytest.raises(ValueError, match="differently each time"):
        Loader(Made(4, lambda _: os.urandom(8))).replay(0, 0)
    loader = Loader(Made(4, drawn), num_workers=1, seed=1, worker_init_fn=lambda worker: random.seed(worker))
    assert_same(list(loader)[2], loader.replay(0, 2))
    loader.seed = 2
    with pytest.raises(ValueError, match="the seed was 1"):
        loader.replay(0, 2)


@pytest.mark.fork
def test_replay_runs_a_worker_init_fn_in_workers_of_its_own():
    settings, own = {"scale": 1}, random.Random(0)

    def make(value, sample=lambda index: index * settings["scale"], **options):
        options = {"num_workers": 2, "worker_init_fn": lambda worker: settings.update(scale=value(worker))} | options
        return Loader(Made(8, sample), 4, seed=0, **options)

    for loader in make(lambda _: 10), make(lambda _: random.random(), num_workers=1):
        assert_same(list(loader)[1], loader.replay(0, 1))
    assert settings["scale"] == 1
    for loader in make(int), make(lambda _: random.random(), num_workers=1, persistent_workers=True):
        with pytest.raises(ValueError, match="depends on which worker"):
            loader.replay(0, 1)
    with pytest.raises(ValueError, match="draws from own"):
        make(int, lambda _: own.random() < 2).replay(0, 1)
    with pytest.raises(ZeroDivisionError):
        make(lambda _: 1 / 0).replay(0, 1)
    with pytest.raises(WorkerDiedError):
        make(int, lambda _: kill_self()).replay(0, 1)
    with pytest.raises(WorkerTimeoutError):
        make(int, lambda _: time.sleep(0.3), timeout=0.1).replay(0, 1)


@pytest.mark.fork
def test_replay_is_exact_or_refuses_if_the_dataset_asks_for_its_worker():
    loader = Loader(Made(4, lambda index: get_worker_info().num_workers + index), 2, num_workers=2)
    assert_same(list(loader)[1], loader.replay(0, 1))
    with pytest.raises(ValueError, match="depends on which worker"):
        Loader(Made(4, lambda _: get_worker_info().id), 2, num_workers=2).replay(0, 1)
    assert get_worker_info() is None
    with pytest.raises(ValueError, match="depends on which worker"):
        kept = {}
        Loader(Made(4, lambda _: kept.setdefault("id", get_worker_info().id)), 2, num_workers=2).replay(0, 1)


def test_a_crash_says_how_to_replay_its_batch():
    with pytest.raises(WorkerDiedError) as caught:
        list(Loader(Made(8, lambda index: index == 5 and kill_self()), 2, num_workers=1))
    assert "loader.replay(0, 2)" in full_text(caught.value)


def test_a_breakpoint_in_a_worker_gets_advice():
    def stop(_):
        raise bdb.BdbQuit  # as pdb does when it finds no keyboard

    with pytest.raises(bdb.BdbQuit) as caught:
        list(Loader(Made(1, stop), num_workers=1))
    assert "breakpoint() can't read" in full_text(caught.value)


def test_rng_is_unseeded_outside_a_loader():
    assert Made(9, drawn)[3] != Made(9, drawn)[3]


def test_reprs():
    loader = Loader(Made(4), 2, seed=7, num_workers=1, max_skips=3, shard=(0, 2))
    assert repr(loader) == "Loader(<Made>, batch_size=2, num_workers=1, seed=7, max_skips=3, shard=(0, 2))"
    list(loader)
    assert repr(loader.stats()).startswith("Stats(batches=1, samples=2, elapsed_seconds=0.")
    assert repr(loader.last_batch) == "BatchInfo(epoch=0, number=0, indices=(0, 1))"
