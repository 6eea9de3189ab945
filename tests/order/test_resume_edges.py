"""A resume is exact or says that it isn't, and costs nothing to a loop that saves no state."""

import collections
import itertools
import mmap
import random
import signal
import threading
import time
from pathlib import Path

import kinds
import numpy as np
import pytest
from support import Made, Seasons, flat, noisy
from test_resume import through_json

from loaderpool import Loader, WorkerDiedError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WORKERS = pytest.mark.parametrize("workers", [0, 1])
KEPT = pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])


def resumed(make, loader):
    fresh = make()
    fresh.load_state_dict(through_json(loader.state_dict()))
    return fresh


@WORKERS
@pytest.mark.parametrize("after_loop", [False, True])
def test_starting_again_at_a_finished_epoch_empties_only_that_one(workers, after_loop):
    def make():
        return Loader(Made(9), 3, sampler=kinds.StartsOver(), seed=0, num_workers=workers)

    loader = make()
    list(itertools.islice(loader, None if after_loop else 3))
    loader = resumed(make, loader)
    assert [(loader.set_epoch(epoch), len(list(loader)))[1] for epoch in range(3)] == [0, 3, 3]


@pytest.mark.parametrize("finished", [False, True])
def test_the_datasets_epoch_outlasts_the_epoch_that_it_was_told_for(finished):
    loader = Loader(Seasons(4), seed=0)
    loader.set_epoch(3), next(iter(loader))
    list(itertools.islice(loader, None if finished else 1))
    assert set(flat(resumed(lambda: Loader(Seasons(4), seed=0, num_workers=1), loader))) == {3}
    loader.dataset.set_epoch(7), next(iter(loader))
    assert set(flat(resumed(lambda: Loader(Seasons(4), seed=0), loader))) == {7}


@pytest.mark.parametrize("size", [100, 110])
def test_an_epoch_in_which_the_dataset_grew_resumes_as_it_would_have_gone_on(size):
    data = list(range(100))
    loader = Loader(data, 25, True, seed=0)
    iterator = iter(loader)
    next(iterator), loader.state_dict(), data.extend(range(100, 110))
    again = resumed(lambda: Loader(range(size), 25, True, seed=0), loader)
    assert flat(again) == flat(iterator) and sorted(flat(again)) == list(range(size))


@pytest.mark.parametrize("shard", [None, (1, 2)])
def test_the_keyed_order_goes_on_under_another_batch_size(shard):
    loader = Loader(Made(40), 4, True, seed=0)
    seen = flat(itertools.islice(loader, 3))
    shards = [None] if shard is None else [(0, 2), shard]
    rest = [flat(resumed(lambda s=s: Loader(Made(40), 7, True, seed=0, shard=s), loader)) for s in shards]
    assert sorted(itertools.chain(seen, *rest)) == list(range(40))


@pytest.mark.parametrize("order", [lambda size: {"shuffle": True}, lambda size: {"sampler": range(size)}])
@pytest.mark.parametrize(("size", "batch_size"), [(30, 4), (20, 7), (9, 2)])
def test_a_finished_epoch_loads_whatever_the_sizes_are_now(order, size, batch_size):
    loader, unbroken = Loader(Made(20), 4, seed=0, **order(20)), Loader(Made(size), batch_size, seed=0, **order(size))
    list(loader), unbroken.set_epoch(1)
    assert flat(resumed(lambda: Loader(Made(size), batch_size, seed=0, **order(size)), loader)) == flat(unbroken)


@pytest.mark.parametrize("changes", [{"dataset": Made(9)}, {"batch_size": 3}, {"seed": 2}, {"sampler": range(7)}])
def test_a_refusal_names_a_way_out(changes):
    options = {"dataset": Made(8), "batch_size": 2, "sampler": range(8), "seed": 1}
    loader = Loader(**options)
    loader.set_epoch(4), next(iter(loader))
    with pytest.raises(ValueError, match=r"Change that back, or call set_epoch\(4\)"):
        resumed(lambda: Loader(**options | changes), loader)


class InPlace(list):
    def __iter__(self):
        random.shuffle(self)
        return super().__iter__()


@pytest.mark.parametrize(
    "key", [str, lambda i: (i, 224), lambda i: [i, i], lambda i: np.full(2, i), lambda i: Path(str(i))]
)
@pytest.mark.parametrize("steps", [3, None])
def test_any_kind_of_key_is_checked_in_and_between_epochs(key, steps):
    def make(kind):
        return lambda: Loader(Made(0, repr), None, sampler=kind(map(key, range(24))), seed=0)

    for kind in InPlace, list:
        loader = make(kind)()
        list(loader), list(itertools.islice(loader, steps))
        if kind is list:
            assert list(resumed(make(kind), loader))
        else:
            with pytest.warns(UserWarning, match="didn't give the indices"):
                list(resumed(make(kind), loader))


class Flaky:
    """Raises once at item 4, and by default goes on with item 5."""

    def __init__(self, fails, uses_item=True):
        self.fails, self.uses_item = fails, uses_item

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 4 and self.fails:
            self.at, self.fails = self.at + self.uses_item, False
            raise OSError("read error")
        if self.at == 24:
            raise StopIteration
        self.at += 1
        return self.at - 1


@WORKERS
@pytest.mark.parametrize("batch_size", [3, 4])
@pytest.mark.parametrize(("uses_item", "fails_again"), list(itertools.product([True, False], repeat=2)))
def test_a_stream_resumes_past_a_batch_that_raised(workers, batch_size, uses_item, fails_again):
    def make(fails):
        return Loader(Flaky(fails, uses_item), batch_size, seed=0, num_workers=workers)

    loader = make(True)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(OSError, match="read error"):
        next(iterator)
    next(iterator)
    again = resumed(lambda: make(fails_again), loader)
    if uses_item or fails_again:
        assert flat(again) == flat(iterator)
    else:
        with pytest.warns(UserWarning, match="starts anew"):
            assert flat(again) == list(range(24))


@pytest.mark.fork
def test_reading_forward_is_no_timeout():
    class Slow:
        def __iter__(self):
            return (time.sleep(0.06) or item for item in range(99))

    def make():
        return Loader(Slow(), seed=0, num_workers=1, timeout=1.5)

    loader = make()
    list(itertools.islice(loader, 50))
    assert next(iter(resumed(make, loader))) == 50


@pytest.mark.parametrize("load", [False, True])
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGKILL)])
def test_an_epoch_whose_workers_fail_to_start_is_not_used_up(load, fault):
    good, loader = (Loader(Made(12), 2, True, seed=0, num_workers=1) for _ in range(2))
    list(good), list(loader)
    iterator = iter(good)
    if load:
        next(iterator), loader.load_state_dict(good.state_dict())
    loader.worker_init_fn = lambda _: fault()
    with pytest.raises((ZeroDivisionError, WorkerDiedError)):
        list(loader)
    assert loader.state_dict() == good.state_dict()
    loader.worker_init_fn = None
    assert flat(loader) == flat(iterator)


@pytest.mark.parametrize("batches", [0, 1, 5])
def test_a_samplers_count_of_epochs_is_restored_if_only_its_class_has_one(batches, silent):
    def make():
        return Loader(range(100), 2, sampler=kinds.CountsAsItStarts(), seed=0, collate_fn=list)

    list(loader := make())
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    again = resumed(make, loader)
    assert list(again) == (list(iterator) or list(loader))


def test_an_epoch_whose_iter_fails_is_not_used_up():
    loader = Loader(Made(12), 2, True, seed=0, num_workers=1, multiprocessing_context="spawn")
    loader.dataset.lock = threading.Lock()
    with pytest.raises(Exception, match="can't be pickled"):
        iter(loader)
    loader.multiprocessing_context = "fork"
    assert flat(loader) == flat(Loader(Made(12), 2, True, seed=0))


@KEPT
def test_a_streams_state_carries_over_where_the_unbroken_run_keeps_it(options):
    with Loader(kinds.GoesOn(), 4, seed=0, **options) as loader:
        list(loader)
        with resumed(lambda: Loader(kinds.GoesOn(), 4, seed=0, **options), loader) as again:
            assert flat(again) == flat(loader) == list(range(11, 20))


def test_new_workers_start_a_stream_as_it_was_built():
    loader = Loader(kinds.GoesOn(), 4, seed=0, num_workers=1)
    list(loader)
    assert flat(resumed(lambda: Loader(kinds.GoesOn(), 4, seed=0, num_workers=1), loader)) == flat(loader)


def test_a_persistent_stream_that_was_broken_off_goes_on_from_what_was_delivered():
    def make():
        return Loader(kinds.GoesOn(), 2, seed=0, num_workers=2, persistent_workers=True)

    with make() as loader:
        list(itertools.islice(loader, 2)), next(iter(loader))
        with resumed(make, loader) as again:
            assert [item for item in flat(again) if item > 1000] == list(range(1003, 1010))


def test_a_map_style_datasets_state_is_said_to_be_unsaved_once():
    class WithState(Made, kinds.StartsOver):
        pass

    loader = Loader(WithState(3))
    with pytest.warns(UserWarning, match="WithState is not part of the loader's state"):
        loader.state_dict()
    assert loader.state_dict()


class Costly(kinds.StartsOver):
    """Its state takes long, and its items no time."""

    def __init__(self):
        self.calls = mmap.mmap(-1, 1)

    def state_dict(self):
        self.calls[0] += 1
        time.sleep(0.02)
        return super().state_dict()


@WORKERS
@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.fork
def test_snapshots_are_rare_until_someone_saves_and_the_first_save_is_exact(workers, as_stream):
    def make():
        data = {"dataset": Costly()} if as_stream else {"dataset": Made(9), "sampler": Costly()}
        return Loader(**data, seed=0, num_workers=workers)

    loader = make()
    assert len(list(loader)) == 9 and (loader.dataset if as_stream else loader.sampler).calls[0] <= 2
    loader = make()
    iterator = iter(loader)
    list(itertools.islice(iterator, 4))
    assert flat(resumed(make, loader)) == flat(iterator) == [5, 6, 7, 8, 9]


@WORKERS
def test_a_stream_that_shuffles_with_a_global_generator_loses_nothing(workers):
    class Buffered:
        def __init__(self):
            self.left = list(range(30))

        def __iter__(self):
            while self.left:
                yield self.left.pop(random.randrange(len(self.left)))

        def state_dict(self):
            time.sleep(0.005)
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def make():
        return Loader(Buffered(), 2, seed=0, num_workers=workers)

    loader = make()
    assert sorted(flat(itertools.islice(loader, 6)) + flat(resumed(make, loader))) == list(range(30))


@pytest.mark.parametrize("look", [1, None])
def test_a_look_at_the_loader_makes_no_epoch_repeat_anothers_draws(look):
    def epochs(look):
        loader = Loader(Made(9, noisy), 3, sampler=kinds.ByEpoch(), seed=0)
        list(itertools.islice(loader, look)) if look != 0 else None
        return [(loader.sampler.set_epoch(epoch), np.concatenate(list(loader))[:, 1].tolist())[1] for epoch in range(3)]

    assert len(set(itertools.chain(*epochs(look)))) == 27


@pytest.mark.parametrize("workers", [0, 2])
def test_a_private_epoch_may_be_set_after_iter(workers):
    early, late = (Loader(Made(9, noisy), 3, sampler=kinds.ByPrivateEpoch(), seed=0, num_workers=workers) for _ in "ab")
    early.set_epoch(2)
    iterator = iter(late)
    late.sampler.set_epoch(2)
    assert np.concatenate(list(iterator))[:, 0].tolist() == np.concatenate(list(early))[:, 0].tolist()


def test_passes_that_are_cut_short_never_repeat_and_resume_at_any_step():
    class Staged(kinds.ByEpoch):
        def __iter__(self):
            return iter(random.sample(range(10**6), 4))

    def make():
        return Loader(range(10**6), 2, sampler=Staged(), seed=0)

    def run(loader, passes, steps):
        for number in passes:
            loader.sampler.set_epoch(number // 3)
            yield from itertools.islice(loader, steps)

    assert len(set(flat(run(make(), range(9), 1)))) == 18
    whole = flat(run(make(), range(9), None))
    for done in range(1, 17):
        list(itertools.islice(run(loader := make(), range(9), None), done))
        assert flat(run(resumed(make, loader), range(done // 2, 9), None)) == whole[2 * done :], done


def test_only_an_epoch_is_ever_passed_to_set_epoch():
    class Growing:
        samples_per_epoch, told = 20, ()

        def set_epoch(self, epoch):
            self.told, self.samples_per_epoch = (*self.told, epoch), 20 * (epoch + 1)

        def __iter__(self):
            return iter(range(self.samples_per_epoch))

    def make():
        return Loader(range(99), 10, sampler=Growing(), seed=0)

    for through_loader in False, True:
        loader = make()
        (loader if through_loader else loader.sampler).set_epoch(2), next(iter(loader))
        again = resumed(make, loader)
        through_loader or again.sampler.set_epoch(2)
        assert flat(again) == list(range(10, 60)) and again.sampler.told == (2,)


@WORKERS
def test_a_sampler_that_counts_its_epochs_can_be_set_to_the_next_after_a_break(workers):
    class Both(kinds.CountsEpochs, kinds.ByEpoch):
        pass

    loader = Loader(range(99), 4, sampler=Both(), seed=0, num_workers=workers, persistent_workers=bool(workers))
    with loader:
        assert [(loader.sampler.set_epoch(epoch), flat(itertools.islice(loader, 2))[0])[1] for epoch in range(3)] == [
            0,
            10,
            20,
        ]


@pytest.mark.parametrize("counts", [(None, 2), (None, None), (2, 2), (2, 0)])
def test_a_resume_starts_a_sampler_with_a_state_no_more_often_than_it_has_to(counts):
    class Counted(kinds.StartsOver):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    def make():
        return Loader(range(99), 2, sampler=Counted(), seed=0)

    loader = make()
    for count in counts:
        list(itertools.islice(iter(loader), count))
    again = resumed(make, loader)
    assert flat(again) == list(range(1 + 2 * (counts[1] or 0), 10)) and again.sampler.passes <= 2


def test_a_generator_that_is_seeded_after_a_load_stays_so():
    def make():
        return Loader(range(100), 2, sampler=kinds.OwnGenerator(), seed=0)

    list(loader := make())
    again = resumed(make, loader)
    again.sampler.generator.bit_generator.state = kinds.OwnGenerator().generator.bit_generator.state
    assert flat(again) == list(kinds.OwnGenerator())


@pytest.mark.parametrize("workers", [0, 2])
def test_what_the_user_does_to_a_sampler_after_a_break_stands(workers):
    loader = Loader(Made(9), sampler=kinds.GoesOn(), seed=0, num_workers=workers)
    next(iter(loader))
    loader.sampler.load_state_dict({"at": 6, "laps": 5})
    assert flat(loader) == [57, 58, 59]
    loader = Loader(Made(9), sampler=kinds.OwnGenerator(), seed=0, num_workers=workers)
    next(iter(loader))
    loader.sampler.generator.bit_generator.state = kinds.OwnGenerator().generator.bit_generator.state
    assert flat(loader) == list(kinds.OwnGenerator())


class ByItsEpoch(kinds.StartsOver):
    """Its state includes the epoch that it was told."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (100 * self.epoch + item for item in super().__iter__())

    def state_dict(self):
        return {"given": self.given, "epoch": self.epoch}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.epoch = state["epoch"]


@KEPT
@pytest.mark.parametrize("use", ["stream", "sampler", "wrapped sampler"])
@pytest.mark.parametrize("directly", [False, True])
def test_an_epoch_that_is_set_after_a_load_beats_the_one_in_the_state(options, use, directly):
    def make():
        mine = ByItsEpoch()
        data = {"stream": {"dataset": mine}, "sampler": {"sampler": mine}}.get(
            use, {"batch_sampler": kinds.Pairs(mine)}
        )
        return Loader(**{"dataset": Made(9), **data}, seed=0, **options), mine

    (loader, _), (again, mine) = make(), make()
    with loader, again:
        list(loader), again.load_state_dict(loader.state_dict())
        (mine if directly else again).set_epoch(1)
        assert flat(again)[0] == 101


def test_carrying_a_state_over_takes_no_item_from_a_queue():
    class Drains(kinds.OwnIterator):
        def __iter__(self):
            return iter(queue.popleft, None)

    queue, loader = collections.deque([0, None, 1, 2, None]), Loader(Drains(), seed=0)
    assert flat(loader) == [0] and flat(resumed(lambda: Loader(Drains(), seed=0), loader)) == [1, 2]
