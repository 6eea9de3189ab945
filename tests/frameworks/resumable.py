"""Loaders of each kind with three batches an epoch on each rank, whose samples show their random numbers."""

import random

import torch
from support import Made
from torch.utils.data import IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import loaderpool
from loaderpool.torch import DataLoader


def place():
    return (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_initialized()
        else (0, 1)
    )


def sample(index):
    return torch.tensor([index, torch.rand(()), loaderpool.rng().random()])


class Shuffled(IterableDataset):
    """Each rank and worker has items of its own."""

    def __init__(self, size=6):
        self.size, self.first = size, 100 * place()[0]

    def __iter__(self):
        info = loaderpool.get_worker_info()
        mine = range(self.first + (info.id if info else 0), self.first + self.size, info.num_workers if info else 1)
        return map(sample, random.sample(mine, len(mine)))


class Sized(Shuffled):
    def __len__(self):
        return self.size


class Counting(Shuffled):
    """Its state outlasts an epoch."""

    at = laps = 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield sample(self.first + 10 * self.laps + self.at)
        self.at, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"at": self.at, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


class Told(Sized):
    """Someone has to call its set_epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (item + 1000 * self.epoch for item in super().__iter__())


def table():
    return Made(6 * place()[1], sample)


def weighted(**options):
    return WeightedRandomSampler([1] * len(table()), len(table()), **options)


LOADERS = {
    "shuffle": lambda: DataLoader(table(), 2, shuffle=True, seed=0),
    "no set_epoch": lambda: DataLoader(table(), 2, sampler=weighted(), seed=0),
    "stream": lambda: DataLoader(Shuffled(), 2, seed=0),
    "stream with workers": lambda: DataLoader(Shuffled(7), 2, num_workers=2, persistent_workers=True, seed=0),
    "sized stream": lambda: DataLoader(Sized(), 2, seed=0),
    "stream with a state": lambda: DataLoader(Counting(), 2, seed=0),
    "stream that is told": lambda: DataLoader(Told(), 2, seed=0),
    "sampler with a state": lambda: DataLoader(
        table(), 2, sampler=StatefulDistributedSampler(table(), *place()[::-1]), seed=0
    ),
    "a seed for each rank": lambda: DataLoader(Sized(), 2, seed=place()[0], shard=(0, 1)),
    "feed": lambda: DataLoader(loaderpool.Feed(Counting, torch.clone), 2, seed=0),
}
