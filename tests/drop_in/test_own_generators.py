"""A generator that a dataset owns gives new draws in each worker and epoch. Programs that were right stay torch's."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from support import Made, flat

from loaderpool import Feed
from loaderpool.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def torch_generator(seed):
    return torch.Generator().manual_seed(seed)


def in_place(own, seed):
    if isinstance(own, np.random.Generator):
        own.bit_generator.state = type(own.bit_generator)(seed).state
    else:
        own.manual_seed(seed) if isinstance(own, torch.Generator) else own.seed(seed)


def draw(own):
    return (
        torch.rand((), generator=own, dtype=torch.float64).item() if isinstance(own, torch.Generator) else own.random()
    )


def philox(seed):
    return np.random.Generator(np.random.Philox(seed))


KINDS = pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, random.Random, torch_generator, philox]
)


class Owner(Made):
    def __init__(self, own, sample=lambda own, index: draw(own)):
        super().__init__(16)
        self.settings, self.sample = {"noise": own}, sample

    def __getitem__(self, index):
        return self.sample(self.settings["noise"], index)


def epochs(dataset, kind=DataLoader, count=3, **options):
    torch.manual_seed(0)
    loader = kind(dataset, 4, **{"num_workers": 2} | options)
    return [value for _ in range(count) for value in flat(loader)]


@KINDS
@pytest.mark.parametrize(
    "options, starts",
    [({}, 6), ({"seed": 0}, 6), ({"num_workers": 1}, 3), ({"persistent_workers": True}, 2), ({"max_skips": 1}, 6)],
)
@pytest.mark.sweep(3)
def test_only_a_workers_first_sample_repeats(make, options, starts):
    drawn = epochs(Owner(make(0)), **options)
    assert len(set(drawn)) == 48 - starts + 1
    assert "seed" in options or epochs(Owner(make(0)), **options) == drawn


MODULE_LEVEL = random.Random(0)


class Helped(Made):
    def __getitem__(self, index):
        return self._noise()[0]

    def _noise(self):
        return [MODULE_LEVEL.random() for _ in range(2)]


class InClass(Made):
    own = np.random.RandomState(0)

    def __getitem__(self, index):
        return self.own.random()


class Slotted:
    __slots__ = ("draw",)

    def __init__(self):
        self.draw = random.Random(0).random

    def __call__(self, index):
        return self.draw()


class Part(stock.Dataset):
    def __init__(self, own, size):
        self.own, self.size = own, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.own.random()


@pytest.mark.parametrize(
    "dataset",
    [
        Helped(16),
        InClass(16),
        Made(16, Slotted()),
        Made(16, lambda index, own=random.Random(0): own.random()),  # noqa: B008
        Made(16, lambda index, *, own=random.Random(0): own.random()),  # noqa: B008
        stock.Subset(
            stock.ConcatDataset([*(Part(None, 0) for _ in range(300)), Part(random.Random(0), 16)]), range(16)
        ),
        Feed(lambda: range(16), Slotted()),
    ],
)
def test_wherever_it_is_kept(dataset):
    assert len(set(epochs(dataset))) == 43


def test_one_that_only_a_late_sample_moves():
    drawn = epochs(Owner(random.Random(0), lambda own, index: own.random() if index > 8 else 0.0))
    assert len(set(drawn) - {0}) == 7 * 3 - 6 + 1


def test_where_single_samples_are_not_seen_only_the_first_batch_repeats():
    own = random.Random(0)
    assert len(set(epochs(range(16), collate_fn=lambda _: torch.tensor([own.random()], dtype=torch.float64)))) == 7
    batched = type("Batches", (Made,), {"__getitems__": lambda self, indices: [own.random() for _ in indices]})(16)
    assert len(set(epochs(batched))) == 4 + 24


@KINDS
def test_two_that_were_seeded_alike_stay_alike(make):
    pairs = epochs(Owner([make(1), make(1), make(2)], lambda own, index: torch.tensor([*map(draw, own)], dtype=float)))
    assert all(image == mask != other for image, mask, other in pairs) and len({pair[0] for pair in pairs}) == 43


class Table(Owner):
    table = None

    def __getitem__(self, index):
        self.table = self.table or [draw(self.settings["noise"]) for _ in range(16)]
        return self.table[index]


def seeding(seed_of):
    return {
        "worker_init_fn": lambda worker: in_place(stock.get_worker_info().dataset.settings["noise"], seed_of(worker))
    }


def replacing(worker):
    stock.get_worker_info().dataset.settings["noise"] = random.Random(worker)


class SameShuffle(stock.IterableDataset):
    def __init__(self, own):
        self.own = own

    def __iter__(self):
        me = stock.get_worker_info()
        return itertools.islice((draw(self.own) for _ in range(16)), me.id, None, me.num_workers)


RIGHT = {
    "a table that is drawn late": (Table, {}),
    "seeded for each sample": (lambda own: Owner(own, lambda own, index: in_place(own, index) or draw(own)), {}),
    "never used": (lambda own: Owner(own, lambda own, index: index), {}),
    "seeded for each worker": (Owner, seeding(lambda worker: torch.initial_seed() % 2**32)),
    "seeded to the state that it had": (Owner, seeding(lambda worker: 0)),
    "replaced in each worker": (Owner, {"worker_init_fn": replacing}),
    "one persistent worker": (Owner, {"num_workers": 1, "persistent_workers": True}),
    "no workers": (Owner, {"num_workers": 0}),
    "the global one": (lambda own: Owner([np.random.mtrand._rand, torch.default_generator], first_of_each), {}),
    "a stream's": (SameShuffle, {}),
}


def first_of_each(generators, index):
    return sum(map(draw, generators))


@KINDS
@pytest.mark.parametrize("program", RIGHT)
@pytest.mark.sweep(3)
def test_a_program_that_was_right_gives_torchs_batches(program, make):
    dataset, options = RIGHT[program]
    assert epochs(dataset(make(0)), **options) == epochs(dataset(make(0)), stock.DataLoader, **options)


@KINDS
def test_a_worker_init_fn_that_leaves_it_alone_changes_nothing(make):
    assert epochs(Owner(make(0)), worker_init_fn=int) == epochs(Owner(make(0)))


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"num_workers": 1}])
def test_those_of_two_loaders_stay_alike_too(options):
    images, masks = (DataLoader(Owner(random.Random(0)), 4, **{"num_workers": 2} | options) for _ in range(2))
    pairs = [pair for _ in range(3) for batches in zip(images, masks) for pair in zip(*(b.tolist() for b in batches))]
    assert all(image == mask for image, mask in pairs) and len(set(pairs)) >= 43


def test_a_new_loader_over_a_new_wrapper_in_each_epoch():
    own = random.Random(0)
    assert len({value for _ in range(3) for value in flat(DataLoader(Owner(own), 4, num_workers=2))}) == 43


@KINDS
def test_one_workers_first_pass_is_as_without_workers_and_so_is_each_after_a_new_seed(make):
    loader = DataLoader(Owner(own := make(0)), 4, num_workers=1)
    for seed in range(3):
        in_place(own, seed)
        assert flat(loader) == flat(DataLoader(Owner(make(seed)), 4))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("renew", [in_place, lambda own, epoch: random.Random(epoch)])
def test_one_that_set_epoch_seeds(renew, persistent):
    class Told(Owner):
        def set_epoch(self, epoch):
            self.settings["noise"] = renew(self.settings["noise"], epoch) or self.settings["noise"]

    with DataLoader(Told(random.Random(9)), 4, num_workers=2, persistent_workers=persistent) as loader:
        assert len({value for epoch in range(3) for value in loader.set_epoch(epoch) or flat(loader)}) == 45


def test_one_that_only_set_epoch_draws_from_stays_the_same_everywhere():
    class Shuffled(Owner):
        def set_epoch(self, epoch):
            self.order = self.settings["noise"].sample(range(16), 16)

        def __getitem__(self, index):
            return self.order[index]

    with DataLoader(Shuffled(random.Random(0)), 4, num_workers=2, persistent_workers=True) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert sorted(flat(loader)) == list(range(16))
