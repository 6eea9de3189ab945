"""Parts of a program that workers can get wrong, and a comparison of random programs of them. It needs only NumPy."""

import collections
import random

import numpy as np

SIZE, EPOCHS = 24, 3


class Ingredient:
    """Gives an exact number for each sample. The loop may `change` it between epochs."""

    def __init__(self, folder, choose):
        pass

    def change(self, choose):
        pass

    def close(self):
        pass


class Labels(Ingredient):
    def __init__(self, folder, choose):
        self.labels = choose.choice([list, np.array, lambda values: dict(enumerate(values))])([0] * SIZE)

    def __call__(self, index):
        return self.labels[index]

    def change(self, choose):
        self.labels[choose.randrange(SIZE)] = choose.randrange(1, 999)


class Scale(Ingredient):
    factor = 1

    def __call__(self, index):
        return self.factor * index

    def change(self, choose):
        self.factor = choose.randrange(2, 999)


class LateTable(Ingredient):
    def __init__(self, folder, choose):
        self.own, self.table = np.random.default_rng(choose.randrange(999)), None

    def __call__(self, index):
        self.table = self.own.permutation(SIZE) if self.table is None else self.table
        return self.table[index]


class SeededBySample(Ingredient):
    def __init__(self, folder, choose):
        self.own = choose.choice([random.Random, np.random.RandomState])()

    def __call__(self, index):
        self.own.seed(index)
        return self.own.random()


class Cache(Ingredient):
    def __init__(self, folder, choose):
        self.cache = {}

    def __call__(self, index):
        return self.cache.setdefault(index, [index**2])[0]

    def change(self, choose):
        self(choose.randrange(SIZE))


class Map(Ingredient):
    def __init__(self, folder, choose):
        self.values = np.memmap(folder / "map", np.int64, "w+", shape=2 * SIZE)[::-2]

    def __call__(self, index):
        return self.values[index]

    def change(self, choose):
        self.values[choose.randrange(SIZE)] = choose.randrange(1, 999)


class Records(Ingredient):
    """A fresh worker opens the file again."""

    def __init__(self, folder, choose):
        np.arange(SIZE).repeat(2048).tofile(folder / "records")
        self.__setstate__((folder / "records", choose.choice(["rb", "r+b"])))

    def __getstate__(self):
        return self.how

    def __setstate__(self, how):
        self.how, self.file = how, open(*how)  # noqa: SIM115

    def __call__(self, index):
        self.file.seek(index * 2048 * 8)
        return np.frombuffer(self.file.read(2048 * 8), np.int64)[-1]

    def close(self):
        self.file.close()


INGREDIENTS = Labels, Scale, LateTable, SeededBySample, Cache, Map, Records


class Program:
    """Beside the exact numbers it has noise, for an image and for its mask."""

    def __init__(self, parts, make_generator):
        self.parts, self.generators = parts, make_generator and [make_generator(0), make_generator(0)]

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        noise = [each.random() for each in self.generators] if self.generators else [0.0, 0.0]
        exact = np.array([index, *(part(index) for part in self.parts)], float)
        return {"exact": exact, "noise": np.array(noise), "wide": np.array(index * 99, "u1" if index < 1 else "i8")}

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Doubled:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return (sample := self.inner[index]) | {"exact": 2 * sample["exact"]}


class Whole:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return map(self.inner.__getitem__, range(SIZE))


def _rows(batch):
    return [[*exact, wide] for exact, wide in zip(batch["exact"].tolist(), batch["wide"].tolist())]


def _run(kind, seed, folder, **options):
    """The exact part of each pass, and all noise. One seed always gives the same program."""
    choose = random.Random(seed)
    parts = [each(folder, choose) for each in choose.sample(INGREDIENTS, choose.randint(2, len(INGREDIENTS)))]
    if is_stream := choose.random() < 0.3:
        dataset = Whole(Program(parts, None))
    else:
        dataset = Doubled(Program(parts, choose.choice([random.Random, np.random.RandomState, np.random.default_rng])))
    options["persistent_workers"] = choose.random() < 0.7 and options["num_workers"] > 0
    loader, passes, noise = kind(dataset, choose.choice([2, 4, 6]), **options), [], []
    try:
        for _ in range(EPOCHS):
            nests_at = None if is_stream else choose.choice([None, None, 0, 1])
            passes.append(rows := [])
            for step, batch in enumerate(loader):
                rows += _rows(batch)
                noise += map(tuple, batch["noise"].tolist())
                if step == nests_at:
                    passes.append([row for inner in loader for row in _rows(inner)])
            for part in parts:
                if choose.random() < 0.5:
                    part.change(choose)
    finally:
        for part in parts:
            part.close()
    return passes, noise


def assert_workers_change_nothing(kind, seed, method, folder):
    expected, _ = _run(kind, seed, folder, num_workers=0)
    assert all(len(rows) == SIZE for rows in expected)
    for workers in 1, 3:
        passes, noise = _run(kind, seed, folder, num_workers=workers, multiprocessing_context=method)
        assert passes == expected
        assert all(image == mask for image, mask in noise)
        # The first sample of each worker that starts may repeat, and no other.
        repeats = [count for (draw, _), count in collections.Counter(noise).items() if draw and count > 1]
        assert len(repeats) <= 1 and sum(repeats) <= 2 * EPOCHS * workers
