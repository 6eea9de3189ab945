"""The loaders whose states are in tests/fixtures/stock_states_v*.json. Run as a program, it prints such a file."""

import itertools
import json
import random

import torch
from support import flat
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import sampler as stateful

from loaderpool.torch import DataLoader


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(12), 12))


def generator():
    return torch.Generator().manual_seed(torch.initial_seed())


OPTIONS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": generator()},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * 12, 12, generator=generator())},
    "distributed": lambda: {"sampler": DistributedSampler(range(12), 1, 0)},
    "torchdata": lambda: {"sampler": stateful.RandomSampler(range(12), generator=generator())},
    "stream": lambda: {"dataset": Shuffled(), "num_workers": 1},
}


def make(name, seed):
    torch.manual_seed(seed)
    return DataLoader(**{"dataset": range(12), "batch_size": 3} | OPTIONS[name]())


def after_loading(name, state):
    (loader := make(name, 1)).load_state_dict(state)
    return [flat(loader), flat(loader)]


def stored(name, count):
    list(loader := make(name, 0))
    loader.set_epoch(1)
    list(itertools.islice(loader, count))
    return {"state": (state := loader.state_dict()), "rest": after_loading(name, state)}


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps([stored(name, count) for count in (2, None)])}' for name in OPTIONS)
    print("{\n" + ",\n".join(lines) + "\n}")
