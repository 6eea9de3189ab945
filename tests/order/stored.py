"""The loaders whose states are in tests/fixtures/kinds_v*.json. Run as a program, it prints such a file."""

import itertools
import json
import warnings

import kinds
from support import flat

from loaderpool import Feed, Loader

STREAMS = ["StartsOver", "GoesOn", "Reshuffles", "OwnIterator", "StateInIterator", "Stateless"]
SAMPLERS = [*STREAMS, "DrawsAsItGoes", "OwnGenerator", "ByEpoch", "ByPrivateEpoch", "CountsEpochs", "CountsAsItStarts"]
USES = {
    "sampler": (SAMPLERS, lambda kind: {"dataset": range(2000), "sampler": kind(), "batch_size": 2}),
    "wrapped": (STREAMS[:3], lambda kind: {"dataset": range(2000), "batch_sampler": kinds.Pairs(kind())}),
    "stream": (STREAMS, lambda kind: {"dataset": kind(), "batch_size": 2}),
    "feed": (["StartsOver"], lambda kind: {"dataset": Feed(kind, int), "batch_size": 2}),
}
# The batches that each of two epochs gave before the state was taken. None is all.
MOMENTS = (None, 2), (None, None), (2, 2), (2, 0), (None, 5)
NAMES = [f"{use} {kind}" for use, (names, _) in USES.items() for kind in names]


def make(name):
    use, kind = name.split()
    return Loader(**USES[use][1](getattr(kinds, kind)), seed=3)


def after_loading(name, state, epoch):
    """Two epochs, of which the first is named unless `epoch` is None."""
    (loader := make(name)).load_state_dict(state)
    if epoch is not None:
        loader.set_epoch(epoch)
    return [flat(loader), flat(loader)]


def stored(name, moment):
    loader = make(name)
    for epoch, count in enumerate(moment):
        loader.set_epoch(epoch)
        list(itertools.islice(iter(loader), count))
    state = loader.state_dict()
    return {"state": state, "rest": after_loading(name, state, None), "from epoch 2": after_loading(name, state, 2)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = (f'"{name}": {json.dumps([stored(name, moment) for moment in MOMENTS])}' for name in NAMES)
    print("{\n" + ",\n".join(lines) + "\n}")
