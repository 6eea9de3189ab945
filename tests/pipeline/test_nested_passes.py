"""A second iter() over persistent workers leaves the first pass whole."""

import itertools
import random

import numpy as np
import pytest
from support import Made, Stream, descendants, flat, noisy, worker_pids

from loaderpool import Loader

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def nested(loader, at, inner_steps):
    outer, inner = [], []
    for step, batch in enumerate(loader):
        outer.append(batch.tolist())
        if step in at:
            inner += [each.tolist() for each in itertools.islice(loader, inner_steps)]
    return outer, inner, flat(loader)


@pytest.mark.parametrize("at", [{0}, {2, 5}, {9}])
@pytest.mark.parametrize("inner_steps", [None, 1])
@pytest.mark.parametrize(
    "order, more",
    [
        ({"shuffle": True}, {}),
        ({"shuffle": True}, {"overlap_epochs": True, "pin_memory": True}),
        ({"sampler": range(39, -1, -1)}, {}),
    ],
)
@pytest.mark.sweep(2)
def test_both_passes_are_as_without_workers(order, more, at, inner_steps):
    expected = nested(Loader(Made(40, noisy), 4, seed=0, **order), at, inner_steps)
    with Loader(Made(40, noisy), 4, seed=0, **order, **more, **PERSISTENT) as loader:
        assert nested(loader, at, inner_steps) == expected and len(expected[0]) == 10


class Unrepeatable:
    def __iter__(self):
        yield from random.SystemRandom().sample(range(40), 40)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_sampler_that_could_not_be_read_again(in_order):
    with Loader(range(40), 4, sampler=Unrepeatable(), in_order=in_order, **PERSISTENT) as loader:
        outer, inner, _ = nested(loader, {3}, None)
        assert sorted(np.ravel(outer)) == sorted(np.ravel(inner)) == list(range(40))


@pytest.mark.parametrize("dataset", [range(8), Stream(8)])
def test_two_passes_side_by_side(dataset):
    with Loader(dataset, 2, seed=0, **PERSISTENT) as loader:
        pairs = list(zip(loader, loader, strict=True))
    assert len(pairs) == 4 and all(a.reshape(2, -1)[:, 0].tolist() == b.reshape(2, -1)[:, 0].tolist() for a, b in pairs)


def test_an_iterator_that_is_only_held_costs_no_workers_and_those_of_one_that_goes_on_end_with_it():
    with Loader(range(40), 4, **PERSISTENT) as loader:
        next(held := iter(loader))
        workers, before = worker_pids(held), descendants()
        assert len(list(later := iter(loader))) == 10 and worker_pids(later) == workers and descendants() == before
        next(held)
        own = worker_pids(held)
        assert len(list(held)) == 8 and not set(own) & set(workers) and held._pipeline.pool.closed
        assert worker_pids(iter(loader)) == workers


def test_close_ends_it_too():
    loader = Loader(range(40), 4, **PERSISTENT)
    next(held := iter(loader)), iter(loader), loader.close()
    with pytest.raises(RuntimeError, match="was closed"):
        next(held)


def test_a_streams_pass_cannot_go_on_and_says_so():
    with Loader(Stream(40), 4, **PERSISTENT) as loader:
        next(held := iter(loader))
        assert len(list(loader)) == 10
        with pytest.raises(RuntimeError, match="pass inside a pass"):
            next(held)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, PERSISTENT])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": range(39, -1, -1)}])
def test_a_state_is_of_the_pass_that_gave_the_last_batch(order, options):
    with Loader(range(40), 4, seed=0, **order, **options) as loader:
        next(outer := iter(loader)), next(iter(loader)), next(outer)
        (resumed := Loader(range(40), 4, seed=0, **order)).load_state_dict(loader.state_dict())
        assert flat(resumed) == (rest := flat(outer)) and len(rest) == 32
