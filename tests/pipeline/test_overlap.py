"""overlap_epochs changes when batches are made, and nothing else."""

import itertools
import mmap
import os
import random
import signal
import time

import pytest
from support import (
    At,
    Made,
    Seasons,
    alive,
    assert_same,
    descendants,
    eventually,
    fail,
    flat,
    is_asleep,
    kill_self,
    noisy,
    wait_for_file,
    wait_until,
    worker_pids,
)

from loaderpool import Loader, WorkerDiedError, get_worker_info
from loaderpool._protocol import Outcome

OPTIONS = {"shuffle": True, "seed": 1, "num_workers": 2, "persistent_workers": True}


class Counted:
    """Counts the samples that each worker has made, and does `action` for those of epoch 1."""

    def __init__(self, action=list):
        self.counts, self.action = mmap.mmap(-1, 2), action
        with Loader(Made(1, lambda _: get_worker_info().seed - get_worker_info().id), **OPTIONS) as probe:
            self.second = [flat(probe) for _ in range(2)][1][0]

    def __call__(self, index):
        info = get_worker_info()
        self.counts[info.id] += 1
        if info.seed - info.id == self.second:
            self.action()
        return index

    def reaches(self, total):
        return eventually(lambda: sum(self.counts[:]) >= total, 20) and sum(self.counts[:]) == total


@pytest.mark.fork
def test_the_next_epoch_is_begun_early_and_that_work_is_kept():
    counted = Counted()
    with Loader(Made(12, counted), overlap_epochs=True, **OPTIONS) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert sorted(flat(loader)) == list(range(12)) and counted.reaches(12 * epoch + 16)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.fork  # a fork server collects a killed worker at once, which may leave none to kill
def test_batches_are_as_without_it_whatever_happens_between_epochs(seed):
    def run(overlap):
        rng, helpers, seen = random.Random(seed), descendants(), []
        dataset = rng.choice([Made(11, noisy), Seasons(11)])
        options = {"overlap_epochs": overlap, "max_restarts": 99, "pin_memory": rng.random() < 0.3, **OPTIONS}
        with Loader(dataset, 2, **options) as loader:
            state, size = loader.state_dict(), dataset.size
            for _ in range(8):
                change = rng.randrange(8)
                if change == 0:
                    loader.set_epoch(rng.randrange(4))
                elif change == 1 and size == dataset.size:
                    loader.load_state_dict(state)
                elif change == 2:
                    dataset.size -= 1
                elif change == 3:
                    loader.seed, size = rng.randrange(9), None
                elif change == 4:
                    loader.prefetch_factor = rng.randint(1, 3)
                for batch in itertools.islice(loader, rng.choice([None, None, 1, 5])):
                    seen.append(batch.copy())
                    if rng.random() < 0.1:
                        state, size = loader.state_dict(), dataset.size
                        os.kill(min(descendants() - helpers), signal.SIGKILL)
        return seen

    assert_same(run(True), run(False))


@pytest.mark.fork
@pytest.mark.timeout(30)
def test_a_death_in_early_work_is_noticed_when_the_dataset_changes():
    with Loader(dataset := Made(6, Counted(kill_self)), overlap_epochs=True, **OPTIONS) as loader:
        first = flat(itertools.islice(iterator := iter(loader), 5))
        wait_until(lambda: not all(map(alive, worker_pids(iterator))))
        time.sleep(0.002)  # after which next() looks for deaths, even with a batch in hand
        assert sorted(first + flat(iterator)) == list(range(6))
        dataset.size = 5
        loader.set_epoch(2)
        assert sorted(flat(loader)) == list(range(5))


@pytest.mark.parametrize(("action", "kind"), [(fail, ValueError), (kill_self, WorkerDiedError)])
@pytest.mark.parametrize("skipped", [False, True])
@pytest.mark.fork
def test_an_error_waits_for_its_own_epoch(action, kind, skipped):
    counted = Counted(action)
    with Loader(Made(6, counted), overlap_epochs=True, **OPTIONS) as loader:
        first = flat(itertools.islice(iterator := iter(loader), 5))
        wait_until(lambda: sum(counted.counts[:]) > 6)
        assert sorted(first + flat(iterator)) == list(range(6))
        if skipped:
            loader.set_epoch(2)
            assert sorted(flat(loader)) == list(range(6))
        else:
            with pytest.raises(kind):
                list(loader)


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("late", [False, True], ids=["between the epochs", "in the next epoch"])
@pytest.mark.fork
def test_a_death_in_early_work_that_is_thrown_away_costs_nothing(late, pin_memory, tmp_path):
    def let_one_die():
        (tmp_path / "now").touch()
        wait_until(lambda: not all(map(alive, pids)))

    counted = Counted(lambda: (wait_for_file(tmp_path / "now"), kill_self()))
    with Loader(Made(6, counted), overlap_epochs=True, pin_memory=pin_memory, **OPTIONS) as loader:
        pids = worker_pids(iterator := iter(loader))
        assert sorted(flat(iterator)) == list(range(6))
        wait_until(lambda: sum(counted.counts[:]) == 8)
        late or let_one_die()
        loader.set_epoch(2)
        iterator = iter(loader)
        late and let_one_die()
        assert sorted(flat(iterator)) == list(range(6)) and loader.stats().restarts == 0
        loader.set_epoch(1)
        with pytest.raises(WorkerDiedError):
            list(loader)


@pytest.mark.fork
def test_a_death_in_the_first_wanted_batch_after_early_work_is_an_error(tmp_path):
    def make(index):
        if (tmp_path / "now").exists() and get_worker_info().seed != counted.second + get_worker_info().id:
            At(index, kill_self, tmp_path / "once")(index)
        return counted(index)

    counted = Counted(lambda: wait_for_file(tmp_path / "now"))
    with Loader(Made(6, make), overlap_epochs=True, **OPTIONS) as loader:
        assert len(list(loader)) == 6
        loader.set_epoch(2)
        iterator = iter(loader)
        (tmp_path / "now").touch()
        with pytest.raises(WorkerDiedError):
            list(iterator)


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.fork
def test_a_death_that_only_the_pinning_thread_saw_before_a_break_is_not_forgotten(kept, tmp_path, relayed):
    size = 3000  # more than can gather behind a batch that never comes
    dataset = Made(size, At(size - 1, lambda: (wait_for_file(tmp_path / "now"), kill_self()), tmp_path / "once"))
    options = {"overlap_epochs": True, "pin_memory": True, "max_restarts": 1, **OPTIONS, "shuffle": False}
    with Loader(dataset, **options) as loader:
        iterator = iter(loader)
        assert flat(itertools.islice(iterator, size - 1)) == list(range(size - 1))
        wait_for_file(tmp_path / "once"), (tmp_path / "now").touch()
        wait_until(lambda: Outcome.DIED in relayed.outcomes)
        kept or loader.set_epoch(2)
        assert flat(loader) == list(range(size)) and loader.stats().restarts == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [({"persistent_workers": False}, "persistent_workers"), ({"shuffle": False, "sampler": [0]}, "computed ahead")],
)
def test_it_is_refused_where_it_cannot_work(options, named):
    with pytest.raises(ValueError, match=named):
        Loader(Made(4), overlap_epochs=True, **OPTIONS | options)


def test_the_stats_suggest_it_when_the_start_is_what_the_loop_waits_for():
    with Loader(Made(6, lambda _: time.sleep(0.1) or 0), **OPTIONS) as loader:
        for _ in loader:
            time.sleep(0.1)
        assert "overlap_epochs" in str(loader.stats())


@pytest.mark.fork
def test_no_work_is_wasted_on_a_dataset_that_is_told_its_epoch():
    class Told(Made):
        def set_epoch(self, epoch):
            self.epoch = epoch

    counted = Counted()
    with Loader(Told(12, counted), overlap_epochs=True, **OPTIONS) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert sorted(flat(loader)) == list(range(12))
    assert sum(counted.counts[:]) == 36


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("step", range(3))
def test_one_kill_in_an_epoch_shorter_than_the_prefetch_costs_one_restart(step, victim):
    options = {"num_workers": 2, "persistent_workers": True, "overlap_epochs": True, "max_restarts": 1}
    with Loader(Made(6), 2, True, seed=0, **options) as loader:
        restarts = 0
        for epoch in range(5):
            seen = []
            for number, batch in enumerate(iterator := iter(loader)):
                seen += batch.tolist()
                if (epoch, number) == (1, step):
                    os.kill(pid := worker_pids(iterator)[victim], signal.SIGKILL)
                    wait_until(lambda: not alive(pid))
            restarts += loader.stats().restarts
            assert sorted(seen) == list(range(6))
    assert restarts == 1


def test_early_work_is_no_part_of_the_next_epochs_busy_time():
    made = mmap.mmap(-1, 1)

    def make(index):
        time.sleep(0.1 * (made[0] < 4))  # in this epoch and the next
        made[0] += 1
        return index

    options = {"persistent_workers": True, "overlap_epochs": True, "multiprocessing_context": "fork"}
    with Loader(Made(2, make), num_workers=1, seed=0, **options) as loader:
        pid = (list(iterator := iter(loader)), worker_pids(iterator)[0])[1]
        wait_until(lambda: made[0] == 4 and is_asleep(pid))
        iterator = iter(loader)
        time.sleep(0.2)
        list(iterator)
        assert loader.stats().worker_busy[0] * loader.stats().elapsed_seconds < 0.1
