import itertools
import json
import pickle
import random
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from support import Made, assert_same, flat, worker_pids
from texts import documents

from loaderpool import Arrays, Loader, Mix, Pack


def sources(*lengths):
    return [range(1000 * number, 1000 * number + length) for number, length in enumerate(lengths)]


def draws(mix, epochs=1):
    return [sample for epoch in range(epochs) for sample in (mix.set_epoch(epoch) or mix)]


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def test_what_a_seed_gives():
    assert draws(Mix(sources(4, 3), [2, 1], 6, seed=5), 2) == [0, 1001, 3, 2, 1002, 1, 1, 1000, 3, 0, 1001, 2]


def test_every_prefix_is_in_proportion_and_no_sample_repeats_within_a_lap():
    rng = random.Random(0)
    for _ in range(60):
        lengths = [rng.randint(1, 40) for _ in range(rng.randint(1, 7))]
        weights = [rng.randint(1, 9), *(rng.randint(0, 9) for _ in lengths[1:])]
        drawn, counts = draws(Mix(sources(*lengths), weights, 3 * sum(weights), seed=7), 3), Counter()
        for number, sample in enumerate(drawn, 1):
            counts[sample // 1000] += 1
            assert all(abs(counts[n] - number * w / sum(weights)) <= 1.5 for n, w in enumerate(weights))
        assert [counts[number] for number in range(len(weights))] == [9 * weight for weight in weights]
        for number, length in enumerate(lengths):
            own = [sample for sample in drawn if sample // 1000 == number]
            assert all(len(set(lap := own[start : start + length])) == len(lap) for start in range(0, len(own), length))


def test_laps_sources_and_seeds_have_orders_of_their_own():
    orders = set()
    for seed in range(2):
        drawn = draws(Mix(sources(50, 50), [1, 1], 100, seed=seed), 2)
        orders |= {tuple(s % 1000 for s in drawn[start : start + 100 : 2]) for start in (0, 1, 100, 101)}
    assert len(orders) == 8


def test_every_spelling_of_the_weights_gives_the_same_draws():
    spellings = [
        (0.7, 0.3),
        np.array([0.7, 0.3], np.float32),
        [np.int8(70), np.float64(30)],
        [Fraction(7, 3), 1],
        json.loads(json.dumps({0: [7, 3], 15: [14, 6]})),
        {np.int64(0): iter([1.4, 0.6])},
    ]
    for weights in spellings:
        assert draws(Mix(tuple(sources(9, 9)), weights, np.int32(40))) == draws(Mix(sources(9, 9), [7, 3], 40))
    assert Counter(s // 1000 for s in Mix(sources(9, 9, 9), [np.pi, np.e, 1e-30], 100)) == {0: 54, 1: 46}


def test_phases_count_across_epochs_and_laps_go_on_through_them():
    drawn = draws(Mix([*sources(30, 30), []], {25: [1, 1, 0], 0: [1, 0, 0], 35: [0, 1, 0]}, 20), 3)
    assert [Counter(s // 1000 for s in part) for part in (drawn[:25], drawn[25:35], drawn[35:])] == [
        {0: 25},
        {0: 5, 1: 5},
        {1: 25},
    ]
    assert len(set(drawn)) == 60


def test_a_mix_within_a_mix_keeps_its_order():
    def inner():
        return Mix([Arrays(np.arange(9)), Arrays(np.arange(1000, 1009))], [1, 2], 5, seed=1)

    loader = Loader(Mix([inner(), Arrays(np.arange(2000, 2009))], [1, 1], 10), 4)
    drawn = [int(sample) for _ in range(3) for (batch,) in loader for sample in batch]
    assert [sample for sample in drawn if sample < 2000] == [sample for (sample,) in draws(inner(), 3)]
    assert "gathered from a Mix" in str(loader.stats())


def test_any_size_takes_the_same_memory():
    tracemalloc.start()
    try:
        mix = Mix([range(10**15), range(-5, 0)], [0.999, 0.001], 10**18)
        assert mix[10**18 - 1] >= 0 and sum(mix[-index] < 0 for index in range(1, 1001)) == 1
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
    with pytest.raises(ValueError, match="limit"):
        mix.set_epoch(9)


@pytest.mark.parametrize("wrap", [lambda mix: mix, Wrapper])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"threads_per_worker": 2},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "threads_per_worker": 2},
        {"num_workers": 2, "persistent_workers": True, "overlap_epochs": True},
    ],
)
def test_it_follows_the_loaders_epochs_unasked(options, wrap):
    def mix():
        return Mix([np.array(each) for each in sources(20, 9)], [2, 1], 11)

    with Loader(wrap(mix()), 3, shuffle=wrap is not Wrapper, **options) as loader:
        assert [sample for _ in range(3) for sample in flat(loader)] == draws(mix(), 3)
        assert loader.replay(1, 0).tolist() == draws(mix(), 2)[11:14]


def test_persistent_workers_stay_from_epoch_to_epoch():
    with Loader(Mix(sources(9), [1], 4), 2, num_workers=1, persistent_workers=True) as loader:
        pids = set()
        for epoch in range(4):
            if epoch == 2:
                loader.set_epoch(2)
            pids.add(*worker_pids(batches := iter(loader)))
            assert flat(batches) == list(loader.dataset) and loader.dataset.epoch == epoch
        assert len(pids) == 1


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_users_set_epoch_counts(options):
    mix, twin = (Mix(sources(50), [1], 5) for _ in range(2))
    expected = draws(twin, 5)
    with Loader(mix, 5, **options) as loader, Loader(Wrapper(twin), 5, **options) as wrapped:
        for epoch in 3, 3, 0:
            mix.set_epoch(epoch)
            twin.set_epoch(epoch)
            assert flat(loader) == flat(wrapped) == expected[5 * epoch :][:5]
        assert flat(loader) == expected[5:10]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_it_goes_on_after_a_wrapper_has_passed_on_the_loaders_epoch(options):
    wrapper = Wrapper(Mix(sources(50), [1], 5))
    wrapper.set_epoch = wrapper.inner.set_epoch
    with Loader(wrapper, 5, **options) as loader:
        loader.set_epoch(1)
        assert flat(loader) + flat(loader) == draws(Mix(sources(50), [1], 5), 3)[5:]


def test_two_loaders_share_one_mix():
    mix = Mix([np.arange(50)], [1], 6)
    first, second = Loader(mix, 2), Loader(mix, 2)
    second.set_epoch(1)
    assert [flat(each) for each in zip(*zip(first, second))] == np.reshape(draws(mix, 2), (2, 6)).tolist()
    assert list(pickle.loads(pickle.dumps(mix))) == list(mix)


def test_no_token_is_lost_or_repeated_over_any_change_of_workers_and_ranks():
    rng = random.Random(1)
    for seed in range(12):
        docs = [documents(seed, 40, 8, first) for first in (1, 1000)]

        def mix(docs=docs):
            return Mix([Pack(docs[0], 8), Pack(docs[1], 8, split=False)], [0.7, 0.3], 48)

        expected, seen, state = draws(mix(), 2), [], {}
        while len(seen) < len(expected):
            count, size, steps = rng.randint(1, 3), rng.randint(2, 4), rng.randint(1, 5)
            loaders = [Loader(mix(), size, seed=0, shard=(n, count), num_workers=n % 2) for n in range(count)]
            for loader in loaders:
                loader.load_state_dict(state)
            if 0 < -len(seen) % 48 < count:  # those would be left out
                continue
            for step in zip(*(list(itertools.islice(loader, steps)) for loader in loaders), strict=True):
                seen += [dict(zip(batch, row)) for batch in step for row in zip(*batch.values())]
            state = json.loads(json.dumps(rng.choice(loaders).state_dict()))
        assert_same(seen, expected)


def test_a_resume_fetches_nothing_that_came_before():
    fetched = []

    def loader(**options):
        return Loader(Mix([Made(10**12, lambda index: fetched.append(index) or index)], [1], 10**15), seed=0, **options)

    (first := loader(batch_size=4)).set_epoch(9000)
    batches = iter(first)
    next(batches)
    (second := loader(batch_size=2, shard=(1, 2))).load_state_dict(first.state_dict())
    expected = next(batches)[2:].tolist()
    fetched.clear()
    assert next(iter(second)).tolist() == expected and set(fetched) == set(expected)


def state_after(batches, epoch=0, **changes):
    loader = changed(**changes)
    loader.set_epoch(epoch)
    list(itertools.islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


def changed(lengths=(30, 30), weights=(1, 1), size=20, seed=0):
    return Loader(Mix(sources(*lengths), weights, size, seed=seed), 5, seed=0)


@pytest.mark.parametrize(("epoch", "batches"), [(0, 2), (0, 4), (1, 1)])
def test_a_run_may_change_its_future_mixture_but_not_its_past(epoch, batches):
    state, done = state_after(batches, epoch), 20 * epoch + 5 * batches
    later = changed((30, 30, 30), {0: [0.5, 0.5, 0], done: [0, 0, 1]})
    later.load_state_dict(state)
    assert {sample // 1000 for sample in flat(later)} == {2}
    for changes, text in [
        ({"weights": [2, 1]}, "weights differ from draw 0 on"),
        ({"weights": {0: [1, 1], done - 1: [0, 1]}}, f"weights differ from draw {done - 1} on"),
        ({"seed": 1}, "seed was 0, and is 1"),
        ({"size": 25}, "size was 20, and is 25"),
        ({"lengths": (30, 31)}, r"datasets\[1\] has another length"),
    ]:
        with pytest.raises(ValueError, match=text):
            changed(**changes).load_state_dict(state)


def test_what_has_had_no_draw_may_change():
    changed(weights=[1, 0], seed=3, size=9).load_state_dict(state_after(0))
    (loader := changed((30, 99), [1, 0])).load_state_dict(state_after(2, weights={0: [1, 0], 15: [1, 1]}))
    assert len(flat(loader)) == 10


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"weights": [1, -1]}, r"weights\[1\] should be finite and not negative"),
        ({"weights": {0: [1, 1], 5: [float("nan"), 1]}}, r"weights\[5\]\[0\] should be finite"),
        ({"weights": [1, "2"]}, r"weights\[1\] should be a number"),
        ({"weights": [0, 0]}, "above 0"),
        ({"weights": [1]}, "1 numbers for 2 datasets"),
        ({"weights": 1}, "weights should be a list"),
        ({"weights": {5: [1, 1]}}, "starts at draw 0"),
        ({"weights": {0: [1, 1], "0": [1, 2]}}, "two phases"),
        ({"weights": {"web": 1, "code": 1}}, "each key of weights"),
        ({"datasets": [[1], []]}, r"datasets\[1\] is empty"),
        ({"datasets": [[1], iter([1])]}, r"datasets\[1\] should be a map-style"),
        ({"datasets": Pack([[1, 2]], 1)}, "datasets should be a list"),
        ({"datasets": [[1], type("Own", (Mix,), {"__getitem__": id})([[1]], [1], 1)]}, "would be bypassed"),
        ({"size": 0}, "size should be"),
        ({"size": 2.5}, "size should be an integer"),
        ({"seed": None}, "seed should be an integer"),
    ],
)
def test_bad_input_is_named(changes, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Mix(**{"datasets": sources(3, 3), "weights": [1, 1], "size": 4} | changes)
