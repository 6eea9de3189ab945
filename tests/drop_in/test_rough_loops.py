"""Loops that catch errors, break and peek, over batches of unequal size, get what they get from torch's loader."""

import random
import time

import pytest
import torch
import torch.utils.data as stock
from support import Made

from loaderpool.torch import DataLoader


class Labelled(dict):
    """A batch's indices, which like a pandas Series can't be looked up by their offsets."""


def follow(loader, script):
    seen = []
    for steps in script:
        iterator = iter(loader)
        for _ in range(steps):
            try:
                seen.append(next(iterator).tolist())
            except (OSError, StopIteration) as error:
                seen.append(type(error))
    return seen


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(2)
def test_failures_breaks_and_peeks_change_no_other_batch(seed):
    rng = random.Random(seed)
    indices, bad = iter(range(100, 400)), rng.sample(range(100, 200), 6)
    batches = [[next(indices) for _ in range(rng.choice([1, 2, 25]))] for _ in range(12)]
    script = [rng.choice([1, 3, 13]) for _ in range(5)]
    keys = [Labelled.fromkeys(batch) for batch in batches] if seed % 5 == 0 else batches

    def make(index):
        time.sleep(index * 1e-6)  # so that each is the slowest so far
        if index in bad:
            raise OSError
        return index

    dataset = rng.choice([Made(400, make), stock.Subset(Made(400, make), range(400))])
    workers = rng.choice([{}, {"num_workers": 1, "persistent_workers": True}, {"num_workers": 2}])
    ours = rng.choice([{}, {"seed": 0}, {"threads_per_worker": 2}])
    with DataLoader(dataset, batch_sampler=keys, **workers, **ours) as loader:
        assert follow(loader, script) == follow(stock.DataLoader(dataset, batch_sampler=keys), script)
        assert all(100 <= index < 400 for index, _ in loader.stats().slowest)


def test_an_abandoned_batchs_skips_and_times_go_with_it(tmp_path):
    def make(index):
        if index == 30:
            raise OSError
        time.sleep(index * 2e-4)
        return index

    batches = [[0, 1], list(range(2, 60))]
    options = {"num_workers": 1, "persistent_workers": True, "seed": 0, "max_skips": 1}
    with DataLoader(Made(60, make), batch_sampler=batches, **options) as loader:
        for pause in 0.02, 0.15:
            next(iter(loader))
            time.sleep(pause)
            assert torch.cat(list(loader)).tolist() == [*range(30), *range(31, 60)]
            assert loader.stats().skipped == (30,)
