import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import stored
from support import At, Made, Seasons, Stream, assert_same, eventually, fail, fields_of, flat, noisy

import loaderpool
from loaderpool import Loader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def check_every_step(make, make_resumed=None):
    """From the state after any batch, a new loader gives the rest of that epoch and the next."""
    with make() as loader:
        states, epochs = [(0, 0, loader.state_dict())], [[], [], []]
        for number, batches in enumerate(epochs):
            for batch in loader:
                batches.append(batch)
                if number < 2:
                    states.append((number, len(batches), loader.state_dict()))
    for number, step, state in states:
        expected = [epochs[number][step:], epochs[number + 1]] if step < len(epochs[number]) else [epochs[number + 1]]
        with (make_resumed or make)() as loader:
            loader.load_state_dict(through_json(state))
            assert loader.state_dict() == state
            assert_same([list(loader) for _ in expected], expected)


class Unsized:
    def __iter__(self):
        return (random.randrange(100) for _ in range(10))


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(random.SystemRandom().getrandbits(32))

    def __iter__(self):
        return (int(self.generator.integers(100)) for _ in range(10))


class Stateful:
    """Fails if it is read forward, and counts its own epochs."""

    def __init__(self, wrap=int):
        self.at, self.round, self.wrap = 0, 0, wrap

    def __iter__(self):
        info = loaderpool.get_worker_info()
        while self.at < 7:
            self.at += 1
            yield self.wrap(100 * (info.id if info else 0) + 10 * self.round + self.at)
        self.at, self.round = 0, self.round + (info is None and self.wrap is int)

    def state_dict(self):
        return {"at": np.int32(self.at), 0: (self.round, np.arange(2), b"\xff", float("inf"))}

    def load_state_dict(self, state):
        assert_same(state[0][1:], (np.arange(2), b"\xff", float("inf")))
        self.at, self.round = int(state["at"]), state[0][0]


@pytest.mark.parametrize(("saved", "resumed"), [(0, 2), (3, 0), (2, 1)])
@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"drop_last": True}, {"batch_size": None}, {"sampler": Unsized()}]
)
@pytest.mark.sweep(3)
def test_map_style_resumes_from_every_step(saved, resumed, order):
    def make(workers):
        return lambda: Loader(Made(10, noisy), num_workers=workers, **{"batch_size": 3, "seed": 1, **order})

    check_every_step(make(saved), make(resumed))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [OwnGenerator, Stateful])
def test_samplers_with_state_of_their_own_resume(workers, sampler):
    check_every_step(lambda: Loader(Made(0, noisy), 2, sampler=sampler(), seed=1, num_workers=workers))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}])
def test_streams_resume_from_every_step(options):
    check_every_step(lambda: Loader(Stream(11), 2, seed=1, **options))
    check_every_step(lambda: Loader(Stateful(float), 2, seed=1, **options))


def test_nothing_before_the_position_is_loaded():
    loader = Loader(Made(10**12), 4, True, seed=1)
    iterator = iter(loader)
    next(iterator), next(iterator)
    state, loaded = loader.state_dict(), []
    resumed = Loader(Made(10**12, lambda i: loaded.append(i) or i), 4, True, seed=1)
    resumed.load_state_dict(state)
    assert next(iter(resumed)).tolist() == next(iterator).tolist() == loaded
    assert len(json.dumps(state)) < 1000


def test_a_stateful_stream_is_not_read_forward():
    loader, read = Loader(Stateful(float), 2), []
    list(itertools.islice(loader, 2))
    resumed = Loader(Stateful(lambda item: read.append(item) or item), 2)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == read == [5, 6, 7]


def test_a_stream_whose_state_is_not_plain_data_is_read_forward():
    class Odd(Stateful):
        def state_dict(self):
            return {"handle": object()}

    loader, resumed = Loader(Odd(), 2), Loader(Odd(), 2)
    next(iter(loader))
    with pytest.warns(UserWarning, match="not plain data"):
        resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == [3, 4, 5, 6, 7]


def test_a_stream_that_has_shrunk_is_an_error():
    loader, resumed = Loader(Stream(10), num_workers=1), Loader(Stream(2), num_workers=1)
    list(itertools.islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="ended before the position"):
        list(resumed)


@pytest.mark.parametrize("sampler", [None, range(40)])
def test_out_of_order_resumes_lose_and_repeat_nothing(sampler, tmp_path, short_grace):
    gate = tmp_path / "gate"
    seen, state = [], {}
    for steps in 7, 1, 6, 99:
        if steps == 99:
            gate.touch()
        dataset = Made(40, At(0, lambda: eventually(gate.exists, 20)))
        with Loader(dataset, sampler=sampler, num_workers=3, in_order=False, seed=0) as loader:
            loader.load_state_dict(state)
            seen += flat(itertools.islice(loader, steps))
            state = through_json(loader.state_dict())
            assert gate.exists() or (fields_of(loader)["position"]["ahead"] and 0 not in seen)
    assert sorted(seen) == list(range(40))


def test_a_failed_batch_counts_only_if_the_loop_goes_on():
    loader, resumed = Loader(Made(5, At(1, fail)), seed=0), Loader(Made(5), seed=0)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(ValueError, match="corrupt"):
        next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == [1, 2, 3, 4]
    next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == [3, 4]


def stored_in(name):
    return json.loads((Path(__file__).parents[1] / "fixtures" / name).read_text())


def in_format_2(**changes):
    return stored_in("states_v2.json")["shuffled"]["state"] | changes


def mid_epoch(**options):
    loader = Loader(**{"dataset": Made(20), "batch_size": 4, "shuffle": True, "seed": 1, **options})
    loader.set_epoch(2)
    iterator = iter(loader)
    next(iterator), next(iterator)
    return loader.state_dict(), flat(iterator), flat(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_and_set_epoch_in_any_order(workers):
    state, rest, following = mid_epoch()
    loader = Loader(Made(20), 4, True, num_workers=workers)  # its own seed gives way
    loader.load_state_dict(state), loader.set_epoch(2)
    assert loader.seed == 1 and flat(loader) == rest
    loader.load_state_dict(state), iter(loader)  # an iterator that is never read takes nothing
    iterator = iter(loader)
    loader.sampler.set_epoch(2)
    assert flat(iterator) == rest
    iterator = iter(loader)
    loader.set_epoch(9), loader.load_state_dict(state)
    assert flat(iterator) == rest
    loader.load_state_dict(state), loader.set_epoch(3)
    assert flat(loader) == following
    loader.set_epoch(3)
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == following


def test_a_state_survives_what_checkpoint_formats_do_to_it():
    state, rest, _ = mid_epoch()
    mangled = {key: np.array(value) for key, value in state.items()}
    loader = Loader(Made(20), 4, True, seed=1)
    loader.load_state_dict({**mangled, "version": 3.0, "_iterator_finished": False})
    assert flat(loader) == rest
    old = stored_in("states_v2.json")["shuffled"]
    mangled = {key: np.array(value) if isinstance(value, int) else value for key, value in old["state"].items()}
    loader.load_state_dict({**mangled, "ahead": (), "batches": 2.0})
    assert flat(loader) == old["rest"]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda state: mid_epoch(dataset=Made(21))[0], "size=21"),
        (lambda state: mid_epoch(seed=2)[0], "seed=2"),
        (lambda state: mid_epoch(shuffle=False)[0], "shuffle='sequential'"),
        (lambda state: mid_epoch(dataset=Stream(20), shuffle=False, collate_fn=np.concatenate)[0], "kind='stream'"),
        (lambda state: {**state, "version": 4}, "version 4"),
        (lambda state: {**state, "state": state["state"].replace('"epoch":2', '"epoch":1')}, "damaged"),
        (lambda state: {**state, "state": None}, "damaged"),
        (lambda state: {"version": 3, "ranks": 1}, "lacks state"),
        (lambda state: in_format_2(batches=1), "damaged"),
        (lambda state: in_format_2(ahead=[[[[1]]]]), "damaged"),
        (lambda state: in_format_2(draws=None), "damaged"),
        (lambda state: {key: value for key, value in in_format_2().items() if key != "place"}, "lacks place"),
        (lambda state: {"_num_yielded": 3}, "no version"),
        (json.dumps, "not a str"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(damage, reason):
    state, rest, _ = mid_epoch()
    loader = Loader(Made(20), 4, True, seed=1)
    loader.load_state_dict(state)
    with pytest.raises((ValueError, TypeError), match=reason):
        loader.load_state_dict(damage(state))
    assert flat(loader) == rest


def test_a_streams_state_needs_the_same_workers():
    loader = Loader(Stream(20), num_workers=2, seed=0)
    next(iter(loader))
    with pytest.raises(ValueError, match="num_workers=2"):
        Loader(Stream(20), num_workers=3, seed=0).load_state_dict(loader.state_dict())


STORED = {
    "shuffled": lambda: Loader(Made(20), 4, True, seed=1),
    "sharded": lambda: Loader(Made(21), 2, True, seed=1, shard=(1, 2)),
    "own generator": lambda: Loader(Made(0), 2, sampler=OwnGenerator(), seed=1),
    "stateful sampler": lambda: Loader(Made(0), 2, sampler=Stateful(), seed=1),
    "stream": lambda: Loader(Stateful(float), 2, seed=1, num_workers=2),
    "feed": lambda: Loader(loaderpool.Feed(Stateful, int), 2, seed=1, num_workers=2),
}


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("version", [1, 2])
def test_stored_states_still_load(name, version):
    saved = stored_in(f"states_v{version}.json")[name]
    loader = STORED[name]()
    loader.load_state_dict(saved["state"])
    assert flat(loader) == saved["rest"]


@pytest.mark.filterwarnings("ignore:.*never asks which worker")
@pytest.mark.parametrize("name", stored.NAMES)
@pytest.mark.parametrize("version", [2, 3])
def test_stored_states_of_every_kind_give_what_they_gave(name, version):
    for moment, saved in zip(stored.MOMENTS, stored_in(f"kinds_v{version}.json")[name], strict=True):
        assert stored.after_loading(name, saved["state"], None) == saved["rest"], moment
        assert stored.after_loading(name, saved["state"], 2) == saved["from epoch 2"], moment


class Wrapper:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return ([index, index] for index in self.sampler)


class SelfCounting:
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 6

    def __iter__(self):
        yield from range(10 * self.epoch, 10 * self.epoch + 6)
        self.epoch += 1


@pytest.mark.parametrize("workers", [0, 2])
def test_wrapped_and_self_counting_samplers_resume(workers):
    check_every_step(lambda: Loader(Made(0, noisy), batch_sampler=Wrapper(Stateful()), seed=1, num_workers=workers))
    check_every_step(lambda: Loader(Made(0, noisy), 2, sampler=SelfCounting(), seed=1, num_workers=workers))


def test_a_sampler_that_does_not_repeat_itself_starts_the_epoch_anew():
    class InPlace(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    loader, resumed = (Loader(Made(20), 4, sampler=InPlace(range(20)), seed=0) for _ in range(2))
    list(loader), next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="didn't give the indices.*starts anew"):
        assert sorted(flat(resumed)) == list(range(20))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_set_epoch_reaches_every_copy_of_the_dataset_and_the_state(options):
    with Loader(Seasons(3), seed=0, **options) as loader, Loader(Seasons(3), seed=0, **options) as resumed:
        for epoch in range(3):
            iterator = iter(loader)
            loader.set_epoch(epoch)
            assert next(iterator) == epoch
        resumed.load_state_dict(loader.state_dict())
        assert flat(resumed) == [2, 2]


def test_a_late_set_epoch_takes_nothing_from_a_stateful_sampler():
    loader = Loader(Made(0), sampler=Stateful(), num_workers=2)
    iterator = iter(loader)
    loader.set_epoch(3)
    assert flat(iterator) == list(range(1, 8))
