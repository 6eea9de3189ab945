"""Keyed mode and resuming in DataLoader."""

import copy
import io
import itertools
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pytest
import stored_stock
import torch
import torch.utils.data as stock
from PIL import Image
from support import Made, assert_same, descendants, fields_of, flat, noisy
from torchdata.stateful_dataloader import sampler as stateful

from loaderpool import Loader
from loaderpool._marks import digest
from loaderpool.torch import DataLoader
from loaderpool.torch._engine import TorchEngine

pytestmark = pytest.mark.filterwarnings("error:The sampler")

SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "sequential": dict,
    "unbatched": lambda: {"sampler": stock.RandomSampler(range(10)), "batch_size": None},
    "replacement": lambda: {"sampler": stock.RandomSampler(range(10), True, 9)},
    "weighted": lambda: {"sampler": stock.WeightedRandomSampler(range(1, 11), 9)},
    "subset": lambda: {"sampler": stock.SubsetRandomSampler(range(2, 10))},
    "distributed": lambda: {"sampler": stock.DistributedSampler(range(20), 2, 1)},
    "own generator": lambda: {"sampler": stock.RandomSampler(range(9), generator=fresh_generator())},
    "torchdata": lambda: {"sampler": stateful.RandomSampler(range(10), generator=fresh_generator())},
    "torchdata's distributed": lambda: {"sampler": stateful.StatefulDistributedSampler(range(9), 1, 0)},
    "python's random": lambda: {"sampler": Shuffling(range(10))},
}


class Shuffling(list):
    def __iter__(self):
        return iter(random.sample(self[:], len(self)))


def fresh_generator():
    return torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))


def augmented(index):
    return torch.cat([torch.from_numpy(noisy(index)), torch.rand(1)])


def through_checkpoint(state):
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_every_step(make, make_resumed, later_epochs=True):
    torch.manual_seed(0)
    loader, epochs = make(), [[], [], []]
    states = [(0, 0, loader.state_dict())] if later_epochs else []
    for number, batches in enumerate(epochs):
        for batch in loader:
            batches.append(batch)
            states += [(number, len(batches), loader.state_dict())] if number < 2 else []
    for number, step, state in states:
        expected = [batches for batches in (epochs[number][step:], epochs[number + 1]) if batches]
        if later_epochs or step < len(epochs[number]):
            torch.manual_seed(99)
            with make_resumed() as resumed:
                resumed.load_state_dict(through_checkpoint(state))
                for batches in expected[: 2 if later_epochs else 1]:
                    assert_same(list(resumed), batches)
        assert len(json.dumps(state)) < 20_000


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(("saved", "resumed"), [(0, 1), (2, 0)])
@pytest.mark.sweep(2)
def test_keyed_mode_repeats_and_resumes_with_any_sampler(name, saved, resumed):
    def make(workers):
        options = {"batch_size": 3, "seed": 4, "num_workers": workers}
        return lambda: DataLoader(Made(20 if name == "distributed" else 10, augmented), **options | SAMPLERS[name]())

    check_every_step(make(saved), make(resumed))


@pytest.mark.parametrize("name", [*SAMPLERS, "generator option"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.sweep(5)
def test_stock_mode_resumes_the_order_of_indices(name, workers):
    def make():
        order = SAMPLERS.get(name, lambda: {"shuffle": True, "generator": fresh_generator()})()
        return DataLoader(Made(9), **{"batch_size": 3} | workers | order)

    check_every_step(make, make, later_epochs=name != "python's random")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_restored_generator_keeps_stock_mode_exact_though_the_model_draws(workers):
    def run(loader, epochs):
        for _ in range(epochs):
            for batch in loader:
                yield batch.tolist(), torch.rand(1).item()

    torch.manual_seed(0)
    loader = DataLoader(Made(12), 3, True, num_workers=workers)
    steps = run(loader, 3)
    next(steps), next(steps)
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = list(steps)
    torch.manual_seed(5)
    resumed = DataLoader(Made(12), 3, True, num_workers=workers)
    resumed.load_state_dict(state), torch.set_rng_state(generator)
    assert list(run(resumed, 3)) == expected


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("load", [False, True])
def test_the_samplers_epoch_may_be_set_after_iter(seed, load):
    def make():
        return DataLoader(Made(12), 2, sampler=stock.DistributedSampler(range(12), 1, 0), num_workers=2, seed=seed)

    loader, resumed = make(), make()
    loader.sampler.set_epoch(3)
    iterator = iter(loader)
    head = flat(itertools.islice(iterator, 2))
    if load:
        resumed.load_state_dict(loader.state_dict())
    late = iter(resumed)
    resumed.sampler.set_epoch(3)
    assert flat(late) == ([] if load else head) + flat(iterator)


def test_both_classes_give_the_same_keyed_batches_and_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    options = {"dataset": Made(10, augmented), "batch_size": 3, "shuffle": True, "seed": 2}
    assert_same(list(DataLoader(**options)), list(Loader(**options, num_workers=2)))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_state_of_the_other_mode_is_refused():
    with pytest.raises(ValueError, match="mode='keyed'"):
        DataLoader(Made(3)).load_state_dict(DataLoader(Made(3), seed=1).state_dict())
    with pytest.raises(ValueError, match="shuffle='shuffled'"):
        DataLoader(Made(3)).load_state_dict(DataLoader(Made(3), shuffle=True).state_dict())


def test_restarts_in_stock_mode_keep_the_samples():
    helpers, seen = descendants(), []
    torch.manual_seed(0)
    for number, batch in enumerate(DataLoader(Made(200), 2, True, num_workers=2, max_restarts=20)):
        seen += batch.tolist()
        if number % 20 == 0:
            os.kill(max(descendants() - helpers), signal.SIGKILL)
    torch.manual_seed(0)
    assert seen == flat(stock.DataLoader(Made(200), 2, True))


def test_a_version_1_stock_state_still_loads():
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "stock_state_v1.json").read_text())
    loader = DataLoader(Made(20), 4, True)
    loader.load_state_dict(stored["state"])
    assert [flat(loader), flat(loader)] == stored["rest"]


@pytest.mark.parametrize("name", stored_stock.OPTIONS)
@pytest.mark.parametrize("version", [2, 3])
def test_stored_stock_states_give_what_they_gave(name, version):
    for saved in json.loads((Path(__file__).parents[1] / f"fixtures/stock_states_v{version}.json").read_text())[name]:
        assert stored_stock.after_loading(name, saved["state"]) == saved["rest"]


def distributed(**options):
    return DataLoader(Made(8), 2, sampler=stock.DistributedSampler(range(8), 1, 0), **options)


def order_of(epoch):
    sampler = distributed().sampler
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.sweep(3)
def test_a_loop_that_sets_the_samplers_epoch_resumes_at_any_boundary(seed, workers):
    for peek, last, start in itertools.product([False, True], [0, 2], [0, 1]):
        loader, resumed = (distributed(seed=seed, num_workers=workers) for _ in range(2))
        peek and next(iter(loader))
        for epoch in range(last + 1):
            iterator = iter(loader)
            loader.sampler.set_epoch(epoch)
            assert flat(itertools.islice(iterator, 4)) == order_of(epoch)
        resumed.load_state_dict(loader.state_dict())
        seen = []
        for epoch in range(last + start, last + 2):
            resumed.sampler.set_epoch(epoch)
            seen += flat(resumed)
        # Setting a new sampler to 0 changes nothing, so there the finished epoch is taken for another pass.
        assert seen == order_of(0) * (last == start == 0) + order_of(last + 1)


class Noisy(stock.IterableDataset):
    """Its order is drawn as it starts, and each item's noise as that is read."""

    def __iter__(self):
        return (index + torch.rand(()) / 2 for index in random.sample(range(40), 40))


class Buffered(stock.IterableDataset):
    def __iter__(self):
        left = list(range(40))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("kind", [Noisy, Buffered])
@pytest.mark.parametrize("loop_draws", [False, True])
def test_a_stock_stream_is_read_again_with_the_generators_as_they_were(options, kind, loop_draws, recwarn):
    with DataLoader(kind(), 2, **options) as loader, DataLoader(kind(), 2, **options) as resumed:
        list(loader)
        seen = [(batch, loop_draws and torch.rand(1))[0] for batch in itertools.islice(loader, 9)]
        resumed.load_state_dict(through_checkpoint(loader.state_dict()))
        torch.manual_seed(1), random.seed(1)
        rest = [int(item) for item in flat(resumed)]
    is_lost = kind is Buffered and loop_draws and not options  # the loop has drawn between its draws
    assert sorted(rest if is_lost else [int(item) for item in flat(seen)] + rest) == list(range(40))
    assert ["starts anew" in str(each.message) for each in recwarn] == [True] * is_lost


def test_a_persistent_loaders_state_follows_its_batch_size():
    with DataLoader(Made(8), 2, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        loader.batch_sampler.batch_size = 4
        assert len(next(iter(loader))) == fields_of(loader)["identity"]["batch_size"] == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_closing_while_the_sampler_starts_is_not_overlooked(workers):
    class Buckets:
        closes = True

        def __iter__(self):
            if self.closes:
                loader.close()
            return iter([[0], [1]])

    loader = DataLoader(range(2), batch_sampler=Buckets(), num_workers=workers, collate_fn=list)
    with pytest.raises(RuntimeError, match="was closed"):
        list(loader)
    loader.batch_sampler.closes = False
    assert list(loader) == [[0], [1]]


def test_closing_as_a_persistent_loader_is_asked_for_an_epoch_still_gives_an_iterator(monkeypatch):
    plan = TorchEngine.plan
    with DataLoader(range(2), num_workers=1, persistent_workers=True, collate_fn=list) as loader:
        first = list(loader)
        monkeypatch.setattr(TorchEngine, "plan", lambda engine, _: (loader.close(), plan(engine, loader))[1])
        assert list(loader) == first


@pytest.mark.parametrize("interrupts", [False, True])
@pytest.mark.parametrize("kind", ["torchdata", "torchdata's distributed", "own generator", "weighted"])
@pytest.mark.sweep(3)
def test_a_state_after_a_stop_during_the_first_prefetch_is_at_the_first_batch(kind, interrupts):
    class Stopping(stock.BatchSampler):
        stops = False

        def __iter__(self):
            for number, indices in enumerate(super().__iter__()):
                if self.stops and number == 2:
                    if interrupts:
                        raise KeyboardInterrupt
                    loader.close()
                yield indices

    def make(sampler, seed):
        torch.manual_seed(seed)
        return DataLoader(range(10), batch_sampler=Stopping(sampler, 2, False), num_workers=2, collate_fn=list)

    sampler, another = (SAMPLERS[kind]()["sampler"] for _ in range(2))
    unbroken = make(copy.deepcopy(sampler), 0)
    _, expected = list(unbroken), list(unbroken)
    list(loader := make(sampler, 0))
    loader.batch_sampler.stops = True
    with pytest.raises(KeyboardInterrupt if interrupts else RuntimeError):
        iter(loader)
    state = loader.state_dict()
    (resumed := make(another, 1)).load_state_dict(state)
    assert list(resumed) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_large_state_is_exact_when_the_loop_and_collate_fn_draw_too_and_a_batch_fails(workers):
    class Buffer(torch.utils.data.IterableDataset):
        def __init__(self):
            self.left = list(range(80))

        def __iter__(self):
            while self.left:
                yield self.left.pop(int(torch.randint(len(self.left), ())))

        def state_dict(self):
            return {"left": self.left, "table": bytes(1 << 19)}

        def load_state_dict(self, state):
            self.left = state["left"]

    def make(fails_at=None):
        def collate(items):
            if next(numbers) == fails_at:
                raise OSError
            return items, torch.rand(1)

        numbers = itertools.count()
        return DataLoader(Buffer(), 2, num_workers=workers, collate_fn=collate)

    for fails_at in 3, 25:
        seen, loader = [], make(fails_at)
        with pytest.raises(OSError):
            for items, _ in loader:
                seen += items
                torch.rand(1)
        (resumed := make()).load_state_dict(loader.state_dict())
        before, iterator = torch.get_rng_state(), iter(resumed)
        assert torch.equal(before, torch.get_rng_state())
        assert sorted(seen + [item for items, _ in iterator for item in items]) == list(range(80))


def test_a_digest_tells_other_libraries_items_apart_and_decodes_nothing():
    def lazy(number):
        Image.new("L", (40, 40), number).save(file := io.BytesIO(), "PNG")
        return Image.open(file)

    kinds = [
        lambda number: torch.full((99, 99), number, dtype=torch.bfloat16).T,
        lambda number: Image.new("RGB", (40, 40), number),
        lambda number: pandas.Series({"name": "a", "value": number}),
        lambda number: pandas.DataFrame({"value": [number]}),
        lambda number: pyarrow.record_batch({"value": [number]}),
        lazy,
    ]
    for make in kinds:
        assert digest.of_item(make(3)) == digest.of_item(make(3)) != digest.of_item(make(4))
    assert digest.of_item(image := lazy(3)) and image.tile


def test_a_large_shuffle_buffer_that_shares_the_loops_generator_loses_nothing():
    class Large(stock.IterableDataset):
        def __iter__(self):
            buffer = list(range(1000))
            for item in range(1000, 1500):
                yield buffer[slot := int(torch.randint(1000, ()))]
                buffer[slot] = item
            yield from buffer

    for steps in range(2, 8):
        loader, resumed = DataLoader(Large(), 8), DataLoader(Large(), 8)
        [torch.rand(3) for _ in itertools.islice(loader, steps)]
        resumed.load_state_dict(loader.state_dict())
        with pytest.warns(UserWarning, match="starts anew"):
            assert sorted(flat(resumed)) == list(range(1500))


class Permuting:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(10).tolist())


class OnlyItsEpoch(stock.DistributedSampler):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "order",
    [
        lambda: {"batch_sampler": stateful.BatchSampler(Permuting(), 3, False)},
        lambda: {"batch_sampler": stateful.BatchSampler(stock.RandomSampler(range(10)), 3, False)},
        lambda: {"sampler": OnlyItsEpoch(range(10), 1, 0), "batch_size": 3},
    ],
)
@pytest.mark.sweep(3)
def test_a_sampler_whose_state_leaves_something_out_is_read_from_the_start(order, workers, seed):
    def make():
        return DataLoader(Made(10), seed=seed, num_workers=workers, **order())

    loader = make()
    list(loader)
    states, batches = zip(*((loader.state_dict(), batch.tolist()) for batch in loader))
    for steps, state in enumerate(states[:-1], 1):
        (resumed := make()).load_state_dict(state)
        assert [batch.tolist() for batch in resumed] == list(batches[steps:])
