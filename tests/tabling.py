"""Datasets that are written as text, and comparing what two loaders make of them."""

import random
import textwrap
import warnings
from collections.abc import Mapping

import numpy as np
import torch
import torch.utils.data as stock
import tqdm

from loaderpool.torch import DataLoader

ROWS = 24
tqdm.tqdm.monitor_interval = 0  # or Hugging Face's tables start a thread that looks like a leak


def written(body, names=(), /, **attributes):
    """As in a notebook: no file has its source. `body` is an expression, or lines with a `return`."""
    body = textwrap.indent(textwrap.dedent(body if "return" in body else f"return {body}"), " " * 8)
    scope = {"np": np, "torch": torch, "random": random, "__name__": "cell", **dict(names)}
    exec(f"class Mine:\n    def __len__(self): return {ROWS}\n    def __getitem__(self, i):\n{body}", scope)
    vars(dataset := scope["Mine"]()).update(attributes)
    return dataset


def described(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, data
    if isinstance(value, np.ndarray):
        return (
            type(value),
            value.dtype,
            value.shape,
            value.strides,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        )
    if isinstance(value, Mapping):
        return type(value), [(key, described(each)) for key, each in value.items()]
    return (type(value), list(map(described, value))) if isinstance(value, list | tuple) else value


def outcome(loader, between=lambda number: None):
    """The batches up to an error, that error, and the generators afterwards."""
    torch.default_generator.manual_seed(0), random.seed(0), np.random.seed(0)
    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for number, batch in enumerate(loader):
                seen.append(described(batch))
                between(number)
        except Exception as error:
            seen.append(type(error))
    assert not [each.message for each in caught if "shortcut" in str(each.message)]
    return seen, torch.get_rng_state().numpy().tobytes(), random.getstate(), np.random.get_state()[2]


def stats_if_as_torch(make, batch_size=4, change=lambda dataset, number: None, **options):
    """`make` gives a new dataset for each loader, and `change` gets it after each batch."""
    options = options or {"shuffle": True}
    ours, theirs = (kind(make(), batch_size, **options) for kind in (DataLoader, stock.DataLoader))
    results = [outcome(each, lambda number, each=each: change(each.dataset, number)) for each in (ours, theirs)]
    if results[0] != results[1] and results[1][0][-1] in (TypeError, ValueError):
        # Our stacker takes negative strides and NumPy's uint64 numbers, which torch's refuses.
        results[1] = outcome(DataLoader(make(), batch_size, shortcuts=False, **options))
    assert results[0] == results[1]
    return ours.stats()
