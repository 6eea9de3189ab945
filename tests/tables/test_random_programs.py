"""Seeded random `__getitem__` methods over random data, against torch's loader."""

import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.utils.data as stock
from tabling import ROWS, outcome, stats_if_as_torch, written

from loaderpool import Loader

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
EDGES = [0, 1, -1, 127, 128, 255, 256, 2**24 + 1, 2**31, 2**53 + 1, 2**62 + 2**38 + 1]
EDGES += [-0.0, 0.5, -0.7, 1e39, 1e-42, np.nan, np.inf]
ON_ARRAYS = """
    {}.astype(np.DTYPE); np.array({}); np.asarray({}, dtype=np.DTYPE); np.array({}, "DTYPE"); {}.copy(); np.float32({})
    {}.tolist(); {}.T; np.expand_dims({}, 0); np.stack([{0}, {0}], -1); np.concatenate([{0}, {0}]); np.ravel({})
    np.ascontiguousarray({}); {}[::-1]; np.array([{0}, {0}]); np.zeros_like({}); np.moveaxis({}, 0, -1)
"""
TO_TENSORS = """
    torch.tensor({}); torch.tensor({}, dtype=torch.DTYPE); torch.as_tensor({}); torch.from_numpy({})
    torch.FloatTensor({}[:]); torch.Tensor({}[:]); torch.LongTensor([{}])
    torch.as_tensor({}, dtype=torch.DTYPE); torch.tensor([{0}, 1])
"""
ON_TENSORS = """
    {}.float(); {}.long(); {}.to(torch.DTYPE); {}.type(torch.DTYPE); {}.clone().detach(); {}.unsqueeze(0); {}.view(-1)
    {}.permute(1, 0); {}.contiguous(); torch.cat([{0}, {0}], dim=-1); torch.stack(({0}, {0})); {}.double(); {}.bool()
    torch.ones_like({}); torch.tensor({}); {}.permute(2, 0, 1); {}.int(); {}.div(NUMBER); {}.sub(OTHER); {}.ne(NUMBER)
"""
ON_BOTH = """
    {}[1:]; {}[..., 0]; {}[-1]; {}[None]; {}[[1, 0]]; {}.reshape(-1); {}.flatten(); {}.squeeze(); {}.item(); int({})
    float({}); ({} / NUMBER); ({} - NUMBER); (NUMBER * {}); (NUMBER / {}); ({} // NUMBER); ({} % NUMBER); (-{})
    ({} > NUMBER); ({} == NUMBER); (NUMBER <= {}); ({0} + {0}); ({} * OTHER); ({} - OTHER); ({} != OTHER); ({} / OTHER)
    ({0} if OTHER else {0} * 2); ({} + i); (NUMBER - {}); {}[:, [1, 0]]; sum({})
"""
NUMBERS = (
    "2; -3; 255; 300; 0.1; 255.0; 0; True; np.float32(0.3); np.float64(0.1); np.int64(7); np.uint8(200); self.scale"
)
PLACES = """
    i; i; i; i; i; i; -i; i - 1; i // 2; i + 1; i % 5; self.order[i]; int(i); i, ...; i:i + 2; i // 2:i // 2 + 3; i, 1:
    i, [1, 0]; i, :, [1, 0]; i:i + 2, [1, 0]; i:i + 2, :, [1, 0]
"""


def pick(rng, choices):
    return rng.choice([each.strip() for each in choices.strip().replace("\n", ";").split(";")])


def random_array(rng, shape=None, dtypes=(*DTYPES, "uint16", "uint32", "uint64", "float32", "float64", "int64")):
    shape = (ROWS, *(rng.choice([(), (), (3,), (3,), (1,), (2, 3), (2, 2, 3)]) if shape is None else shape))
    numbers = np.random.default_rng(rng.randrange(99))
    array = (numbers.random(shape) - rng.choice([0, 0, 0.5])) * rng.choice([2, 100, 100, 1e5, 1e12])
    with np.errstate(all="ignore"):
        array = array.astype(rng.choice(dtypes), order=rng.choice("CCF"))
        if rng.random() < 0.3:
            array[rng.randrange(ROWS)] = np.array(rng.choice(EDGES)).astype(array.dtype)
    return array


def changed(rng, text, is_tensor):
    for _ in range(rng.randint(0, 3)):
        step = pick(rng, rng.choice([ON_BOTH, ON_TENSORS] if is_tensor else [ON_BOTH, ON_ARRAYS, TO_TENSORS]))
        is_tensor |= step.startswith("torch.")
        other = rng.choice(["self.other[i]", "self.other[0]", "torch.tensor(self.other[i])"])
        step = step.replace("DTYPE", rng.choice(DTYPES)).replace("NUMBER", pick(rng, NUMBERS)).replace("OTHER", other)
        text = step.format(text)
    return text


def as_tuples(array):
    return [tuple(row) if type(row) is list else (row, 1) for row in array.tolist()]


def from_arrays(rng):
    array, kind = (
        random_array(rng),
        rng.choice([np.asarray, np.asarray, torch.from_numpy, np.ndarray.tolist, as_tuples]),
    )
    return changed(rng, f"self.data[{pick(rng, PLACES)}]", kind is torch.from_numpy), kind(array)


def from_frame(rng):
    dtypes = rng.choice([DTYPES, ["float64", "int64"], ["float32"], ["float32", "int64", "uint64"]])
    frame = pd.DataFrame({name: random_array(rng, (), dtypes) for name in "abc"})
    frame = rng.choice(
        [frame, frame.copy(), frame.assign(name="text"), frame.iloc[::-1], frame.set_axis(range(3, ROWS + 3))]
    )
    choices = """
        iloc[i].values; iloc[i].to_numpy(); iloc[i, 0]; iloc[i, :2].values; iloc[i]["b"]; iloc[i].c; loc[i, "a"]
        iloc[i][["c", "a"]].values; iloc[i].drop("a").to_numpy("float32"); loc[i, ["a", "b"]].values; a[i]; b.iloc[i]
        values[i]; c.values[i]; iloc[i].iloc[1:3].astype(float).values; iloc[i, [2, 0]].tolist(); iat[i, 1]
        loc[i].values[:2]; at[i, "c"]; iloc[i:i + 2].values; values[i // 2:i // 2 + 3, 1:]
        b.iloc[i - 1:i + 1].to_numpy(); iloc[i:i + 2][["c", "a"]].to_numpy("float32"); iloc[i:i + 1, 2].values
        iloc[i].values[:3].astype("float32"); iloc[i, 1:3]; loc[i, "a":"b"].to_numpy(); iloc[i - 1].b
    """
    return changed(rng, f"self.data.{pick(rng, choices)}", False), frame


def random_hub_table(rng):
    columns = {name: random_array(rng, dtypes=[*DTYPES, "uint16", "int64"]) for name in "ab"}
    columns = {name: each.tolist() if each.ndim > 2 or rng.random() < 0.3 else each for name, each in columns.items()}
    if rng.random() < 0.3:
        columns["c"] = [[1, 2]] * (ROWS - 1) + [rng.choice([None, [1], [1, None], [3, 4], []])]
    table = datasets.Dataset.from_dict(columns)
    if rng.random() < 0.5:
        table = datasets.concatenate_datasets([table.select(range(7)), table.select(range(7, ROWS))])
    table = rng.choice([table, table.shuffle(seed=1), table.select([*range(ROWS - 2), 0, 0])])
    kind = rng.choice([None, "torch", "torch", "numpy"])
    return table.with_format(
        kind, **rng.choice([{}, {}, {"columns": ["a"]}, {"columns": ["b"], "output_all_columns": True}])
    )


def from_hub_table(rng):
    table = random_hub_table(rng)
    return changed(rng, 'self.data[i]["a"]', table.format["type"] == "torch"), table


def random_dataset(rng, source):
    text, data = source(rng)
    body = rng.choice(["{}", "{}, i", "{{'x': {}, 'rest': [self.other[i], 1.5]}}"]).format(text)
    order = rng.choice([list, np.array, torch.tensor])(rng.sample(range(ROWS), ROWS))
    other = random_array(rng, rng.choice([(), (3,)]), DTYPES)
    dataset = written(body, data=data, order=order, other=other, scale=rng.choice([3, 0.7]))
    return body, stock.Subset(dataset, order) if rng.random() < 0.2 else dataset


@pytest.mark.parametrize("first", range(0, 4000, 1000))
@pytest.mark.parametrize(("source", "count"), [(from_arrays, 1000), (from_frame, 300), (from_hub_table, 100)])
@pytest.mark.sweep(3)
def test_random_programs_give_torchs_batches_and_errors(source, count, first):
    gathered = 0
    for seed in range(first, first + count):
        body, dataset = random_dataset(random.Random(seed), source)
        try:
            gathered += stats_if_as_torch(lambda: dataset).shortcut is not None  # noqa: B023
            if seed % 4 == 0:
                assert outcome(Loader(dataset, 5)) == outcome(Loader(dataset, 5, shortcuts=False))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {body}") from error
    assert gathered > count / 4


def test_random_hugging_face_tables_give_torchs_batches_and_errors():
    tables = [random_hub_table(random.Random(seed)) for seed in range(100)]
    assert sum(stats_if_as_torch(lambda each=each: each).shortcut is not None for each in tables) > 60
