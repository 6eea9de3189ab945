"""Tables without torch, and batches that are copied only if something else refers to them."""

import random
from collections import UserDict

import numpy as np
import pytest
from support import Made, Pair, assert_same, flat, full_text

from loaderpool import Arrays, Loader
from loaderpool._tables import shortcut

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def random_column(rng, rows):
    shape = [rows, *(rng.choice([0, 1, 3, 40]) for _ in range(rng.randint(0, 3)))]
    stored = [2 * size for size in shape]
    dtype = rng.choice(["u1", "?", "i2", "f2", "f4", "i8", "c16", ">f4", "U2", "M8[s]"])
    column = (np.arange(int(np.prod(stored))) % 120).astype(dtype).reshape(stored).copy(order=rng.choice("CCF"))
    return column[tuple(rng.choice([slice(size), slice(None, None, 2), slice(None, None, -2)]) for size in shape)]


def outcome(dataset, **options):
    loader = Loader(dataset, seed=0, **options)
    try:
        return list(loader), loader.stats().shortcut
    except (IndexError, TypeError) as error:
        return [type(error), full_text(error).partition(" in DataLoader")[0]], None


@pytest.mark.filterwarnings("error::UserWarning")
def test_gathered_batches_are_the_ordinary_ones():
    rng, used = random.Random(0), 0
    for _ in range(150):
        rows = rng.randint(1, 12)
        columns = [random_column(rng, rows) for _ in range(rng.randint(1, 2))]
        dataset = rng.choice([columns[0], Arrays(*columns), Arrays(**dict(zip("ab", columns)))])
        odd = [rng.choice([0, -1, -rows, rows - 1, rows - 1, rows, 2**70, np.int64(0)]) for _ in range(3)]
        options = {"batch_size": rng.choice([1, 5]), "num_workers": rng.choice([0, 0, 1])}
        options |= rng.choice([{"shuffle": True}, {"shuffle": True}, {"sampler": odd}])
        (quick, name), (ordinary, none) = outcome(dataset, **options), outcome(dataset, shortcuts=False, **options)
        assert_same(quick, ordinary)
        used += name is not None
        assert none is None
    assert used > 40


@WORKERS
def test_a_large_memory_map_is_gathered_and_named_in_the_stats(workers, tmp_path):
    rows = np.memmap(tmp_path / "rows", np.int32, "w+", shape=(3000, 700))
    rows[:] = np.arange(3000)[:, None]
    loader = Loader(Arrays(tokens=rows, number=range(3000)), 2000, True, num_workers=workers)
    batches = list(loader)
    assert all((batch["tokens"] == batch["number"][:, None]).all() for batch in batches)
    assert sorted(flat(batch["number"] for batch in batches)) == list(range(3000))
    assert "Arrays" in loader.stats().shortcut and loader.stats().shortcut in str(loader.stats())


def test_a_subclass_or_a_collate_fn_is_heeded():
    class Doubled(Arrays):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    for loader in Loader(Doubled(range(3)), 3), Loader(np.arange(3), 3, collate_fn=lambda rows: 2 * np.array(rows)):
        assert flat(loader) == [0, 2, 4]
    assert loader.stats().shortcut is None and "collate_fn" in loader.stats().shortcut_hint


@WORKERS
@pytest.mark.parametrize("fault", ["differs", "draws"])
@pytest.mark.fork
def test_a_shortcut_that_disagrees_is_dropped_with_one_warning(workers, fault, monkeypatch):
    def gather(table, indices, *_):
        return [np.array(list(indices)) + (fault == "differs" or random.random() > 1)]

    monkeypatch.setattr(shortcut, "gather", gather)
    loader = Loader(np.arange(9), 2, num_workers=workers)
    with pytest.warns(UserWarning, match="shortcuts=False") as caught:
        assert flat(loader) == flat(loader) == list(range(9))
    assert sum("shortcut" in str(w.message) for w in caught) == 1 and loader.stats().shortcut is None


def test_an_index_out_of_range_is_skipped_as_without_the_shortcut():
    loader = Loader(np.arange(4), 2, sampler=[0, 1, 9, 3], max_skips=1)
    assert flat(loader) == [0, 1, 3] and loader.stats().skipped == (9,)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (Arrays, "one or more columns"),
        (lambda: Arrays([1], y=[1]), "all by position"),
        (lambda: Arrays(x=[1], y=[1, 2]), "'x': 1, 'y': 2"),
        (lambda: Arrays(x=3), "single value"),
        (lambda: Arrays({"x": [1]}), r"put \*\*"),
    ],
)
def test_wrong_columns_are_refused_by_name(make, said):
    with pytest.raises((TypeError, ValueError), match=said):
        make()


@WORKERS
def test_a_dict_of_columns_is_pointed_to_arrays(workers):
    with pytest.raises(KeyError) as caught:
        list(Loader({"x": np.ones(3), "y": np.ones(3)}, num_workers=workers))
    assert "loaderpool.Arrays" in full_text(caught.value)


WRAPS = [lambda a: a, lambda a: {"x": [(a,)]}, lambda a: Pair(a, 1), lambda a: UserDict(x=a)]


def only_leaf(batch):
    return batch if isinstance(batch, np.ndarray) else only_leaf(batch["x"] if hasattr(batch, "keys") else batch[0])


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("keeps", ["nothing", "the array", "its base", "a view", "the container", "a buffer"])
def test_without_workers_a_batch_is_copied_only_if_something_else_refers_to_it(wrap, keeps):
    kept, addresses = [], []

    def collate(_):
        base = np.frombuffer(buffer := bytearray(48)) if keeps == "a buffer" else np.zeros(6)
        batch = wrap(array := base.reshape(2, 3))
        choices = {"the array": array, "its base": base, "a view": array[1], "the container": batch}
        kept.append(buffer if keeps == "a buffer" else choices.get(keeps)), addresses.append(array.ctypes.data)
        return batch

    (batch,) = Loader(Made(1), collate_fn=collate)
    assert (only_leaf(batch).ctypes.data == addresses[0]) == (keeps == "nothing") and type(batch) is type(
        wrap(np.ones(1))
    )


def test_fresh_samples_pass_through_a_list_uncopied():
    addresses = []

    def make(_):
        addresses.append((sample := np.ones(9)).ctypes.data)
        return sample

    assert [
        sample.ctypes.data for batch in list(Loader(Made(9, make), 3, collate_fn=list)) for sample in batch
    ] == addresses


SCALE = 2


def test_a_class_of_the_users_is_traced_on_every_python():
    """Each release has other instructions for `super()`, comprehensions, `is` and globals."""

    class Rows:
        def __init__(self):
            self.columns, self.transform, self.calls = {"x": np.arange(40.0).reshape(20, 2)}, None, 0

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {name: column[index] * SCALE for name, column in self.columns.items()}

    class Labelled(Rows):
        def __getitem__(self, index):
            row, is_plain = super().__getitem__(index), self.transform is None
            return row if is_plain and self.transform is None else self.transform(row), np.float32(index)

    class Counting(Rows):
        def __getitem__(self, index):
            self.calls += 1
            return self.calls

    for kind in Labelled, Counting:
        (quick, name), (ordinary, _) = (outcome(kind(), batch_size=4, shortcuts=each) for each in (True, False))
        assert_same(quick, ordinary)
        assert (name is not None) == (kind is Labelled)
