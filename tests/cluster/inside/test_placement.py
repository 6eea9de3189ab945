"""The trainer is itself in a placement group, as under Ray Tune and Ray Train."""

import contextlib

import pytest
import ray
from nodes import CPUS
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from loaderpool import Loader
from loaderpool.ray import RayCluster

ONE = {"CPU": 1}


@pytest.fixture
def train():
    def train(workers):
        """A local function, so that it is sent by value."""
        return sum(Loader(range(8), None, seed=0, num_workers=workers, cluster=RayCluster(), timeout=40))

    return train


@contextlib.contextmanager
def reserved(bundles, captures=True):
    group = ray.util.placement_group(bundles)
    try:
        assert group.wait(60)
        yield PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=captures)
    finally:
        ray.util.remove_placement_group(group)


def test_workers_leave_a_group_that_has_no_room_or_say_that_there_is_none_outside(train):
    def trial():
        try:
            train(CPUS)
        except RuntimeError as error:
            return str(error), train(1)

    with reserved([ONE]) as strategy:
        error, total = ray.get(ray.remote(trial).options(scheduling_strategy=strategy).remote(), timeout=120)
    assert total == 28
    assert f"has room for {CPUS - 1} of {CPUS}: each needs 1 CPU" in error and "PlacementGroupFactory" in error


@pytest.mark.slow
def test_workers_use_the_bundles_that_were_reserved_for_them(train):
    with reserved([ONE] * CPUS) as strategy:
        twice = ray.remote(lambda: [train(CPUS - 1) for _ in range(2)])
        assert ray.get(twice.options(scheduling_strategy=strategy).remote(), timeout=120) == [28, 28]


@pytest.mark.slow
def test_the_other_bundles_of_a_group_that_captures_nothing_are_left_to_its_ranks(train):
    with reserved([ONE] * CPUS, captures=False) as strategy, pytest.raises(RuntimeError, match="room for 0 of 1"):
        ray.get(ray.remote(train).options(scheduling_strategy=strategy).remote(1), timeout=120)


def test_a_chosen_group_that_is_too_small_is_refused():
    with reserved([ONE]) as strategy, pytest.raises(RuntimeError, match="scheduling_strategy has room for 1 of 2"):
        iter(Loader(range(8), num_workers=2, cluster=RayCluster(scheduling_strategy=strategy)))


@pytest.mark.slow
@pytest.mark.parametrize("bundles", [1, 2, CPUS])
def test_under_tune(train, tmp_path, bundles):
    from ray import tune

    trial = tune.with_resources(lambda config: {"total": train(2)}, tune.PlacementGroupFactory([ONE] * bundles))
    (result,) = tune.Tuner(trial, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)).fit()
    assert result.error is None and result.metrics["total"] == 28
