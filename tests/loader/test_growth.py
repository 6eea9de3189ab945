"""Nothing that the loader keeps or sends grows with the epochs, or with a stream's errors."""

import gc
import itertools
import pickle
import sys
import weakref

import pytest
from support import At, Made, Seasons, fail, flat

from loaderpool import Loader
from loaderpool._pipeline import history
from loaderpool._pipeline.stats import Counters


@pytest.mark.parametrize("tell", [False, True])
@pytest.mark.parametrize("options", [{}, {"sampler": [1, 0]}, {"num_workers": 1, "persistent_workers": True}])
def test_an_epoch_leaves_nothing_behind(options, tell):
    def blocks_after(count):
        for epoch in itertools.islice(epochs, count):
            tell and loader.set_epoch(epoch)
            next(iter(loader))
        gc.collect()
        return sys.getallocatedblocks()

    with Loader(Seasons(4), 2, **options) as loader:
        epochs = itertools.count()
        before = blocks_after(300)
        assert blocks_after(400) - before < 200


def test_replay_knows_old_epochs_or_says_that_it_has_forgotten(monkeypatch):
    monkeypatch.setattr(history, "_MOST_RUNS", 3)
    loader = Loader(Made(8), 2, True, seed=0)
    firsts = [next(iter(loader)).tolist() for _ in range(9)]
    assert loader.replay(1, 0).tolist() == firsts[1]
    for size, message in (9, "length was 8"), (10, "length was 8"), (11, "no longer knows"):
        loader.dataset.size = size
        next(iter(loader))
        with pytest.raises(ValueError, match=message):
            loader.replay(1, 0)


class Records:
    def __iter__(self):
        return map(lambda number: number // (number % 2), range(1, 10**9))  # noqa: C417  (it goes on after an error)


def good_batches(loader):
    iterator = iter(loader)
    while True:
        try:
            yield next(iterator)
        except ZeroDivisionError:
            continue


def test_each_error_of_a_stream_is_sent_once_and_all_are_resumed(monkeypatch):
    sizes, note = [], Counters.note
    monkeypatch.setattr(Counters, "note", lambda *given: (sizes.append(len(pickle.dumps(given[1]))), note(*given)))
    with Loader(Records(), num_workers=1, seed=0) as loader, Loader(Records(), num_workers=1, seed=0) as resumed:
        assert flat(itertools.islice(good_batches(loader), 300))[-1] == 599 and max(sizes) < 600
        resumed.load_state_dict(loader.state_dict())
        assert flat(itertools.islice(good_batches(resumed), 2)) == [601, 603]


def test_the_next_item_costs_no_more_after_many_errors():
    iterator = iter(Loader(Records()))
    for _ in range(50):
        next(iterator)
        with pytest.raises(ZeroDivisionError):
            next(iterator)
    reachable, todo = 0, [iterator._pipeline.pool._fetchers[0]._cursor._items]
    while todo:
        reachable += isinstance(part := todo.pop(), itertools.chain)
        todo += [each for each in gc.get_referents(part) if isinstance(each, itertools.chain | tuple | type(iter(())))]
    assert reachable <= 1


def test_a_skipped_sample_leaves_no_cycle_that_keeps_the_dataset():
    gc.disable()
    try:
        dataset = weakref.ref((loader := Loader(Made(4, At(1, fail)), 2, max_skips=1)).dataset)
        assert flat(loader) == [0, 2, 3]
        del loader
        assert dataset() is None
    finally:
        gc.enable()
