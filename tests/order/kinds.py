"""Samplers and streams that keep their state in each of the usual ways."""

import random

import numpy as np

import loaderpool


def _offset():
    info = loaderpool.get_worker_info()
    return 1000 * info.id if info else 0


class Sized:
    def __len__(self):
        return 9


class StartsOver(Sized):
    """Each iter() starts at 0, except the one after a load. torchdata's distributed sampler is like this."""

    given = loaded = 0

    def __iter__(self):
        self.given, self.loaded = self.loaded, 0
        while self.given < 9:
            self.given += 1
            yield _offset() + self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = self.loaded = state["given"]


class GoesOn:
    """After a break it goes on where it was. It counts its passes, and has no length."""

    at = laps = 0

    def __iter__(self):
        while self.at < 9:
            self.at += 1
            yield _offset() + 10 * self.laps + self.at
        self.at, self.laps = 0, self.laps + 1

    def state_dict(self):
        return dict(vars(self), at=self.at, laps=self.laps)

    def load_state_dict(self, state):
        vars(self).update(state)


class Reshuffles(StartsOver):
    """Draws each pass's order from a seed that is part of its state."""

    def __init__(self):
        self.seed, self.resuming = 0, False

    def __iter__(self):
        self.seed, self.resuming = self.seed + (not self.resuming), False
        order = random.Random(self.seed).sample(range(100), 9)
        for given in super().__iter__():
            yield _offset() + order[given % 1000 - 1]

    def state_dict(self):
        return {"given": self.given, "seed": self.seed}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seed, self.resuming = state["seed"], state["seed"] > 0


class OwnIterator(Sized):
    at = 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 9:
            raise StopIteration
        self.at += 1
        return _offset() + self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StateInIterator(Sized):
    def __iter__(self):
        return iter(OwnIterator())


class DrawsAsItGoes(StartsOver):
    def __iter__(self):
        return (100 * given + random.randrange(100) for given in super().__iter__())


class OwnGenerator(Sized):
    """Draws once more at its end, as torch's RandomSampler does."""

    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __iter__(self):
        for _ in range(9):
            yield int(self.generator.integers(100))
        self.generator.random()


class ByEpoch(Sized):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(100), 9))


class ByPrivateEpoch(Sized):
    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return iter(random.Random(self._epoch).sample(range(100), 9))


class CountsEpochs(Sized):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from range(10 * self.epoch, 10 * self.epoch + 9)
        self.epoch += 1


class CountsAsItStarts(Sized):
    epoch = 0  # a new one has no attribute of its own

    def __iter__(self):
        self.epoch += 1
        return iter(range(10 * self.epoch, 10 * self.epoch + 9))


class Stateless:
    def __iter__(self):
        return (_offset() + 100 * i + random.randrange(100) for i in range(9))


class Pairs:
    """A batch sampler that hides its sampler from the loader."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return ([index, index + 1] for index in self.sampler)
