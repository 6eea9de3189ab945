"""Which `__getitem__` methods are gathered, which must be declined, and what the stats then say."""

import functools
import gc
import importlib
import itertools
import sys
import types
import weakref
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.utils.data as stock
from tabling import ROWS, described, outcome, stats_if_as_torch, written

from loaderpool import Loader
from loaderpool.torch import DataLoader

PAIR = "torch.tensor(self.X[i], dtype=torch.float32), torch.tensor(self.y[i])"


def table(body=PAIR, names=(), **attributes):
    X, y = np.random.default_rng(0).random((ROWS + 8, 3)), np.arange(ROWS) % 5
    frame = pd.DataFrame(X, columns=list("abc")).assign(name="text")
    usual = {"X": X, "y": y, "frame": frame, "labels": y.tolist(), "transform": None, "log": [], "train": True}
    usual |= {
        "triples": [(i, 2 * i, i / 3) for i in range(ROWS)],
        "columns": np.array([2, 0]),
        "names": frame.columns[:2],
    }
    usual["records"] = [{"text": "a", "ids": [i, i + 1]} for i in range(ROWS)]
    return written(body, names, **usual | attributes)


GATHERED = [
    PAIR,
    "{'x': torch.from_numpy(self.X[i]).float(), 'y': self.labels[i]}",
    "x = self.X[i]\nif self.transform is not None:\n    x = self.transform(x)\nreturn (x, i) if self.train else x",
    "if torch.is_tensor(i):\n    i = i.tolist()\nreturn self.X[i]",
    "if i >= len(self):\n    raise IndexError(i)\nreturn self.X[i : i + 4], self.X[i + 4, 0]",
    "assert 0 <= i < len(self.y)\nreturn {name: torch.tensor(column[i]) for name, column in {'X': self.X}.items()}",
    "row = self.frame.iloc[i]\nreturn row[['a', 'b']].values.astype(np.float32), row.c",
    "x = self.X[i].copy()\nx -= 0.5\nreturn x",
    "torch.tensor(self.labels[i // 2 : i // 2 + 5])",
    "self.frame[['a', 'b']].iloc[i : i + 4].values, self.frame.iloc[i + 1 : i + 3]['c'].to_numpy('float32', copy=True)",
    "user, item, rating = self.triples[i]\nreturn torch.tensor([user, item]), torch.tensor(self.triples[i]), rating",
    "self.records[i]['ids'][1], torch.tensor(self.records[i]['ids']).div(3)",
    "self.X[i : i + 2, self.columns], self.frame.loc[i, self.names].values.astype(float)",
    "self.X[i] if hasattr(self, 'y') and not getattr(self, 'noise', None) else 0",
]


@pytest.mark.parametrize("body", GATHERED)
def test_usual_spellings_are_gathered(body):
    stats = stats_if_as_torch(lambda: table(body))
    assert (stats.shortcut, stats.shortcut_hint) == ("whole batches are gathered from the arrays of Mine", None)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_a_class_from_a_notebook_is_gathered_with_any_workers_and_on_loader(options):
    dataset = stock.Subset(table("{'x': self.X[i].astype('float32'), 'y': self.y[i]}"), range(3, ROWS))
    for kind in DataLoader, Loader:
        fast, plain = (kind(dataset, 4, True, seed=0, **each) for each in (options, {"shortcuts": False}))
        assert described(list(fast)) == described(list(plain)) and "a Subset of the arrays" in fast.stats().shortcut


def flipping(x):
    return -x if np.random.random() < 0.02 else x


DECLINED = {
    "self.log.append(i)\nreturn self.X[i]": "line 4) uses .append of a list",
    "self.train = not self.train\nreturn self.X[i] * self.train": "changes a Mine",
    "global calls\ncalls += 1\nreturn self.X[i] + calls": "assigns to a global variable",
    "self.X[i] + next(counter)": "line 4) does what only works for one sample",
    "self.X[i] * 0 if random.random() < 0.02 else self.X[i]": "line 4) calls random",
    "x = self.X[i]\nreturn x + torch.randn(3).numpy()": "line 5) calls randn",
    "flipping(self.X[i])": "test_traced.py, line",
    "x = self.X[i]\nx *= 2\nreturn x": "changes the sample's ndarray",
    "x = torch.from_numpy(self.X[i])\nx += 1\nreturn x": "changes the sample's Tensor",
    "self.X[i][0] += 1\nreturn self.X[i]": "changes",
    "print(end='')\nreturn self.X[i]": "calls print",
    "try:\n    return self.X[2 * i]\nexcept IndexError:\n    return self.X[0]": "has a try",
    "np.log(self.X[i])": "line 4) calls log",
    "sum(self.X[i].tolist())": "sums Python's floats",
    "self.X[i] * isinstance(self.frame.values, np.ndarray)": "asks for the type",
    "self.frame.iloc[i]['name']": "doesn't hold plain numbers",
    "self.X[i], f'row {i}'": "makes text of",
    "self.X[i] if type(i) is int else 0": "compares with `is`",
}


@pytest.mark.parametrize("body", DECLINED)
def test_what_has_effects_or_is_unknown_is_declined_by_line(body):
    made = []

    def make():
        made.append(table(body, {"calls": 0, "counter": itertools.count(), "flipping": flipping}))
        return made[-1]

    stats = stats_if_as_torch(make)
    assert stats.shortcut is None and DECLINED[body] in stats.shortcut_hint and stats.shortcut_hint in str(stats)
    assert made[0].log == made[1].log and np.array_equal(made[0].X, made[1].X)


@pytest.mark.parametrize("name", ["X", "__getattribute__", "__getattr__"])
def test_an_attribute_that_runs_code_is_read_once_for_each_sample(name):
    def make():
        X, count = vars(dataset := table("self.X[i]")).pop("X"), itertools.count()

        def read(self, wanted="X"):
            return X + next(count) if wanted == "X" else object.__getattribute__(self, wanted)

        setattr(type(dataset), name, property(read) if name == "X" else read)
        return dataset

    assert stats_if_as_torch(make).shortcut is None


def test_a_branch_that_one_sample_takes_is_followed():
    stats = stats_if_as_torch(lambda: table("self.X[i] * random.random() if i == 17 else self.X[i]"), shuffle=False)
    assert stats.shortcut and "a branch goes another way" in stats.shortcut_hint


def test_a_source_file_that_was_edited_after_its_import_is_not_believed(tmp_path, monkeypatch):
    source = "import numpy as np\nclass Rows:\n    X = np.arange(50.0)\n    def __len__(self): return 20\n"
    (path := tmp_path / "edited.py").write_text(source + "    def __getitem__(self, i): return self.X[i + i // 9]")
    monkeypatch.syspath_prepend(tmp_path), monkeypatch.delitem(sys.modules, "edited", False)
    kind = importlib.import_module("edited").Rows
    path.write_text(source + "    def __getitem__(self, i): return self.X[i]")
    assert stats_if_as_torch(kind, shuffle=False).shortcut


def doubled(function):
    return functools.wraps(function)(lambda *arguments, **named: function(*arguments, **named) * next(factors))


factors = itertools.cycle([1, 1, 1, 2])  # so that the first samples don't show it

PATCHES = [
    (PAIR, torch, "tensor"),
    ("np.array(self.X[i])", np, "array"),
    ("torch.from_numpy(self.X[i]).float()", torch.Tensor, "float"),
    ("torch.from_numpy(self.X[i]) / 3", torch.Tensor, "__truediv__"),
    ("self.frame.a.iloc[i]", type(pd.Series().iloc), "__getitem__"),
    ("self.frame[['a', 'b']].iloc[i].to_numpy()", pd.Series, "to_numpy"),
]


@pytest.mark.parametrize(("body", "owner", "name"), PATCHES)
@pytest.mark.parametrize("when", [0, 2])
def test_a_library_function_that_the_program_replaces_is_called(body, owner, name, when):
    def run(kind):
        batches = iter(loader := kind(table(body), 4, collate_fn=None))
        seen = list(itertools.islice(batches, when))
        with mock.patch.object(owner, name, doubled(getattr(owner, name))):
            return described(seen + list(batches)), loader

    ours, loader = run(DataLoader)
    assert ours == run(stock.DataLoader)[0] and (loader.stats().shortcut is not None) == bool(when)


CHANGES = [
    lambda dataset: dataset.X.__imul__(2),
    lambda dataset: setattr(dataset, "X", dataset.X + 1),
    lambda dataset: setattr(dataset, "transform", np.sqrt),
    lambda dataset: setattr(dataset, "train", False),
    lambda dataset: dataset.labels.reverse(),
    lambda dataset: dataset.labels.__setitem__(slice(None), [0.5] * ROWS),
    lambda dataset: setattr(dataset.settings, "scale", 3),
    lambda dataset: dataset.frame.__setitem__("a", 7.0),
    lambda dataset: dataset.frame.iloc.__setitem__((slice(None), 0), 7.0),
    lambda dataset: dataset.frame.sort_values("b", inplace=True),
    lambda dataset: dataset.frame.rename(columns={"a": "b", "b": "a"}, inplace=True),
    lambda dataset: dataset.tensor.add_(1),
    lambda dataset: setattr(dataset.tensor, "data", torch.zeros(ROWS, 2)),
    lambda dataset: dataset.tensor.requires_grad_(),
    lambda dataset: setattr(type(dataset), "__getitem__", lambda self, i: i),
    lambda dataset: type(dataset).__getitem__.__globals__.update(SHIFT=5),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_batches_is_followed(change):
    body = """
        x = self.transform(self.X[i]) if self.transform else self.X[i]
        extra = [self.labels[i], self.frame.iloc[i]["a"], self.tensor[i]] if self.train else []
        return x * self.settings.scale + SHIFT, *extra
    """

    def make():
        return table(body, {"SHIFT": 0}, settings=types.SimpleNamespace(scale=2), tensor=torch.ones(ROWS, 2))

    assert stats_if_as_torch(make, 2, lambda dataset, number: number == 1 and change(dataset)).shortcut


def test_a_column_that_is_replaced_again_and_again_is_followed():
    def change(dataset, number):
        gc.collect(1)
        dataset.frame["w"] = dataset.frame["w"] + 1

    def make():
        return table("self.frame['w'].iloc[i]", frame=pd.DataFrame({"x": range(ROWS)}).assign(w=0.0))

    stats_if_as_torch(make, 2, change, sampler=list(range(ROWS)) * 20)


def test_a_dataset_is_not_kept_alive(request):
    gc.disable(), request.addfinalizer(gc.enable)
    for body in GATHERED[6], "print(end='') or 0":
        alive = weakref.ref(dataset := table(body))
        assert list(DataLoader(dataset, 4))
        del dataset
        assert alive() is None


def odd_at(place, usual, odd):
    return [odd if each == place else usual for each in range(ROWS)]


ODD = [
    ("self.rows[i]['text'] is None", lambda: datasets.Dataset.from_dict({"text": odd_at(9, "a", None)})),
    ("self.rows[i][0] / self.rows[i][1]", lambda: odd_at(9, (1.0, 2.0), (np.nan, 0.0))),
    ("a, b = self.rows[i]\nreturn a, b", lambda: odd_at(9, (1, 2), (1, 2, 3))),
    ("self.rows[i]['a']", lambda: odd_at(9, {"a": 1}, {"b": 1})),
    ("isinstance(self.rows[i][0], int)", lambda: odd_at(9, (1, 2), (None, 2))),
    ("self.rows[i].astype('float32')", lambda: np.array(odd_at(9, [1.0], [1e-60]))),
]


@pytest.mark.parametrize(("body", "make"), ODD)
def test_an_odd_sample_in_a_later_batch_fares_as_ever(body, make):
    with np.errstate(all="raise"):
        stats_if_as_torch(lambda: written(body, rows=make()), shuffle=False)


def test_the_default_dtype_is_followed(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))

    def change(dataset, number):
        torch.set_default_dtype(torch.float64 if number % 2 == 0 else torch.float32)

    assert stats_if_as_torch(lambda: table("torch.tensor(float(self.X[i, 0]))"), 4, change).shortcut


def test_a_batch_shares_no_memory_with_the_dataset():
    dataset = table("self.X[i], torch.from_numpy(self.X[0])")
    before = dataset.X.copy()
    for batch in (loader := DataLoader(dataset, 4)):
        batch[0].zero_(), batch[1].zero_()
    assert np.array_equal(dataset.X, before) and loader.stats().shortcut


def test_a_file_that_is_opened_for_the_first_sample_is_gathered_from_then_on():
    body = "if self.opened is None:\n    self.opened = self.X + 1\nreturn self.opened[i]"
    assert stats_if_as_torch(lambda: table(body, opened=None)).shortcut


def test_a_bad_index_is_named_and_can_be_skipped():
    loader = DataLoader(table(), 2, sampler=[0, 1, 2, 99, 4, 5], max_skips=1)
    assert [len(batch[1]) for batch in loader] == [2, 1, 2] and loader.stats().skipped == (99,)


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: stock.ConcatDataset([each, each])])
def test_a_hugging_face_table_follows_its_format(wrap):
    def make():
        return wrap(
            datasets.Dataset.from_dict({"a": np.arange(ROWS, dtype=np.int8)}).shuffle(seed=0).with_format("numpy")
        )

    def change(dataset, number):
        if number == 2:
            getattr(dataset, "datasets", [dataset])[0].set_transform(lambda rows: {"a": [-each for each in rows["a"]]})

    assert stats_if_as_torch(make, 4, change).shortcut


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    "body", [PAIR, "self.X[i], isinstance(i, int), torch.is_tensor(i)", "self.log.append(i)\nreturn i"]
)
def test_a_subset_sampler_gives_its_own_kind_of_index(convert, body):
    sampler = stock.SubsetRandomSampler(convert([3, 9, 4, 20, 1, 1, 7]))
    ours, theirs = (kind(table(body), 3, sampler=sampler) for kind in (DataLoader, stock.DataLoader))
    assert outcome(ours) == outcome(theirs) and repr(ours.dataset.log) == repr(theirs.dataset.log)
    assert (ours.stats().shortcut is None) == ("log" in body)
