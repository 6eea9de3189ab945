"""A dataset whose samples say who made them."""

import torch

import loaderpool


def witness(index):
    """Only our workers have our worker info, so the last field proves whose engine ran."""
    return torch.tensor([index, torch.rand(()), loaderpool.rng().random(), loaderpool.get_worker_info().num_workers])


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


def gather(value):
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
