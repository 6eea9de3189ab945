"""Documents whose tokens all differ, and taking packed rows apart."""

import itertools
import random

import numpy as np


def documents(seed, count, longest, first=1):
    rng, tokens = random.Random(seed), itertools.count(first)
    return [
        list(itertools.islice(tokens, rng.choice([0, *rng.choices(range(longest + 1), k=5)]))) for _ in range(count)
    ]


def pieces(row):
    """As `position_ids` divide it, without the padding."""
    tokens, positions = np.asarray(row["input_ids"]), np.asarray(row["position_ids"])
    starts = np.flatnonzero(positions == 0)[1:]
    assert all(part.tolist() == list(range(len(part))) for part in np.split(positions, starts))
    return [part.tolist() for part in np.split(tokens, starts) if part.any()]
