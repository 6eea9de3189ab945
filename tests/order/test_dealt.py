"""`shard` with a sampler, a batch sampler, ready-made batches and a Feed."""

import itertools
import json
import random

import kinds
import pytest
import stored
from support import Made, flat, full_text

import loaderpool
from loaderpool import Feed, Loader


class Shuffles:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(random.sample(range(self.size), self.size))


class Counts:
    def __init__(self, size=41):
        self.at, self.size = 0, size

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def ranks(count, arguments, **options):
    return [Loader(**arguments(), seed=3, shard=(rank, count), **options) for rank in range(count)]


def in_step(loaders, steps=None):
    """Their samples, step by step and rank by rank."""
    shares = [list(itertools.islice(loader, steps)) for loader in loaders]
    return [int(sample) for step in zip(*shares, strict=True) for batch in step for sample in batch.reshape(-1)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_and_a_feed_are_divided_like_the_loaders_own_order(drop_last):
    for size, batch_size, count in itertools.product(range(4, 26), (2, 3), (2, 3)):
        for arguments in (
            {"dataset": range(size), "sampler": range(size)},
            {"dataset": Feed(lambda size=size: range(size), int)},
        ):
            options = {"batch_size": batch_size, "drop_last": drop_last}
            own = ranks(count, {"dataset": range(size)}.copy, **options)
            for ours, expected in zip(ranks(count, arguments.copy, **options), own):
                assert [batch.tolist() for batch in ours] == list(expected.batch_sampler)
                if ours.sampler is not None:
                    assert list(ours.batch_sampler) == list(expected.batch_sampler) and len(ours) == len(expected)


MORE = {
    "unsized": lambda: {"dataset": range(99), "sampler": Shuffles(41), "batch_size": 3},
    "long feed": lambda: {"dataset": Feed(Counts, int), "batch_size": 3},
    "keys": lambda: {"dataset": {str(n): n for n in range(41)}, "sampler": list(map(str, range(41))), "batch_size": 3},
}


def arguments_of(name):
    if name in MORE:
        return MORE[name]
    use, kind = name.split()
    return lambda: stored.USES[use][1](getattr(kinds, kind))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", [*MORE, *(name for name in stored.NAMES if not name.startswith("stream"))])
def test_any_number_of_ranks_goes_on_from_any_step(name, caplog):
    rng, arguments = random.Random(name), arguments_of(name)
    (alone,) = ranks(1, arguments)
    expected = [alone.set_epoch(epoch) or flat(alone) for epoch in range(3)]
    for trial in range(12):
        state = {}
        for epoch, order in enumerate(expected):
            seen, is_over = [], False
            while not is_over:
                count, steps = rng.randint(1, 4), rng.randint(1, 2)
                caplog.clear()
                loaders = ranks(count, arguments, num_workers=int(trial == 0))
                for loader in loaders:
                    loader.load_state_dict(state)
                    loader.set_epoch(epoch)
                seen += (taken := in_step(loaders, steps))
                state = json.loads(json.dumps(rng.choice(loaders).state_dict()))
                is_over = not taken or loaders[0].position.epoch > epoch
            assert seen == order[: len(seen)]
            if missing := (len(order) - len(seen)) // (1 + name.startswith("wrapped")):
                assert missing < count and f"last {missing} " in caplog.text


@pytest.mark.parametrize("name", ["sampler GoesOn", "sampler OwnGenerator", "sampler Reshuffles"])
def test_the_epoch_after_a_break_is_the_same_on_all_ranks_whatever_they_had_read_ahead(name):
    for steps in 1, 2, 3:
        orders = []
        for workers in (0, 0), (0, 2), (1, 0):
            loaders = [Loader(**arguments_of(name)(), seed=3, shard=(n, 2), num_workers=workers[n]) for n in range(2)]
            orders.append((in_step(loaders, steps), in_step(loaders)))
        assert orders[0] == orders[1] == orders[2]


def test_a_batch_samplers_batches_stay_whole(caplog):
    batches = [[0], [1, 2, 3], [4, 5], [6], [7, 8]]
    loaders = ranks(2, lambda: {"dataset": range(9), "batch_sampler": batches})
    assert [[batch.tolist() for batch in loader] for loader in loaders] == [batches[0:4:2], batches[1:4:2]]
    assert len(loaders[0]) == 2 and "last 1 batches are left out" in caplog.text


@pytest.mark.parametrize("sampler", [None, range(7)])
def test_without_batching_drop_last_counts(sampler, caplog):
    arguments = {"dataset": range(7), "batch_size": None, "sampler": sampler}.copy
    with pytest.raises(ValueError, match="drop_last=True"):
        ranks(3, arguments)
    assert [list(loader) for loader in ranks(3, arguments, drop_last=True)] == [[0, 3], [1, 4], [2, 5]]
    assert list(ranks(1, arguments, drop_last=True)[0]) == list(range(7)) and not caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_a_feed_draws_alike_on_all_ranks_and_transforms_only_its_own(workers, tmp_path):
    def read():
        return [*random.sample(range(10), 10), *loaderpool.rng().permutation(range(10, 23))]

    def transform(item):
        (tmp_path / str(item)).touch(exist_ok=False)
        return item

    loaders = ranks(3, lambda: {"dataset": Feed(read, transform), "batch_size": 2}, num_workers=workers)
    assert sorted(in_step(loaders)) == list(range(23))


def test_a_samples_draws_follow_from_its_place_on_any_number_of_ranks():
    dataset = Made(19, lambda index: loaderpool.rng().integers(10**9))
    two, three = (
        in_step(ranks(n, lambda: {"dataset": dataset, "sampler": Shuffles(19), "batch_size": 2})) for n in (2, 3)
    )
    assert two == three and len(set(two)) == 19


def test_a_samplers_error_comes_after_the_same_steps_on_all_ranks():
    def failing():
        yield from range(10)
        raise OSError("gone")

    for loader in ranks(2, lambda: {"dataset": range(99), "sampler": failing(), "batch_size": 2}):
        batches = iter(loader)
        assert len(flat(itertools.islice(batches, 2))) == 4
        with pytest.raises(OSError) as caught:
            next(batches)
        assert "gone" in full_text(caught.value)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"dataset": range(9), "sampler": Shuffles(9)}, "needs a seed"),
        ({"dataset": Feed(Counts, int)}, "needs a seed"),
        ({"dataset": Counts(), "seed": 0}, "can't divide a stream"),
        ({"dataset": range(9), "batch_sampler": Loader(range(9), 2, shard=(0, 2)).batch_sampler}, "a second time"),
    ],
)
def test_what_ranks_might_not_agree_on_is_refused(arguments, text):
    with pytest.raises(ValueError, match=text):
        Loader(**arguments, shard=(0, 2))


@pytest.mark.parametrize("sampler", [None, range(40)])
def test_the_position_is_where_a_progress_bar_starts(sampler):
    arguments = {"dataset": range(40), "sampler": sampler, "batch_size": 2}.copy
    first = ranks(2, arguments)[0]
    assert first.position == (0, 0)
    assert [tuple(first.position) for _ in first] == [*((0, done) for done in range(1, 10)), (1, 0)]
    in_step([first], 6)
    for count, done in (1, 12), (2, 6), (4, 3):
        (later := ranks(count, arguments)[0]).load_state_dict(first.state_dict())
        assert (later.position.epoch, later.position.batches) == (1, done)
        later.set_epoch(1)
        assert later.position.batches == done == len(later) - len(list(later))
    first.set_epoch(5)
    assert first.position == (5, 0)


@pytest.mark.parametrize("sampler", [None, range(40)])
def test_the_position_moves_on_if_no_step_is_left(sampler, caplog):
    arguments = {"dataset": range(40), "sampler": sampler, "batch_size": 2}.copy
    in_step(first := ranks(2, arguments), 9)
    (later := ranks(5, arguments)[0]).load_state_dict(first[0].state_dict())
    assert later.position == (1, 0) and "last 4 samples are left out" in caplog.text
    assert len(list(later)) == 4 and later.position == (2, 0)
