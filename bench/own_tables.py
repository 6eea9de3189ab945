"""Datasets over arrays that people write themselves, each job in the spellings that tutorials and repositories have."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset, SubsetRandomSampler, TensorDataset, random_split

ROWS = 50_000


class Table(Dataset):
    def __init__(self, folder: Path, rows: int = ROWS) -> None:
        rng = np.random.default_rng(0)
        self.X, self.y, self.transform = rng.random((rows, 32)), rng.integers(10, size=rows), None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, idx: Any) -> Any:
        return torch.tensor(self.X[idx], dtype=torch.float32), torch.tensor(self.y[idx], dtype=torch.long)


class FromNumpy(Table):
    def __getitem__(self, idx: Any) -> Any:
        if torch.is_tensor(idx):
            idx = idx.tolist()
        x = torch.from_numpy(self.X[idx]).float()
        if self.transform:
            x = self.transform(x)
        return x, self.y[idx]


class Standardised(Table):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.mean, self.std, self.y = self.X.mean(0), self.X.std(0), self.y.tolist()

    def __getitem__(self, idx: Any) -> Any:
        return torch.FloatTensor((self.X[idx, :] - self.mean) / self.std), torch.LongTensor([self.y[idx]])


class AsDict(Table):
    def __getitem__(self, idx: Any) -> Any:
        return {"features": torch.tensor(self.X[idx], dtype=torch.float), "target": torch.tensor(self.y[idx])}


class Encodings(Dataset):
    def __init__(self) -> None:
        ids = np.random.default_rng(0).integers(30_000, size=(10_000, 64))
        self.encodings = {"input_ids": ids.tolist(), "attention_mask": np.ones_like(ids).tolist()}
        self.labels = (ids[:, 0] % 2).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, idx: Any) -> Any:
        item = {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[idx])
        return item


class Frame(Dataset):
    def __init__(self, folder: Path) -> None:
        table = Table(folder, 4096)
        self.features = [f"x{number}" for number in range(32)]
        self.frame = pd.DataFrame(table.X, columns=self.features).assign(label=table.y)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, idx: Any) -> Any:
        row = self.frame.iloc[idx]
        return torch.tensor(row[self.features].values, dtype=torch.float32), torch.tensor(int(row["label"]))


class FrameByPlace(Frame):
    def __getitem__(self, idx: Any) -> Any:
        return self.frame.iloc[idx, :-1].to_numpy().astype(np.float32), self.frame.iloc[idx, -1]


class FrameAndSeries(Frame):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.X, self.y = self.frame[self.features], self.frame["label"]

    def __getitem__(self, idx: Any) -> Any:
        return torch.tensor(self.X.iloc[idx].values).float(), torch.tensor(self.y.iloc[idx])


class Windows(Dataset):
    """A language model's inputs and targets, cut from one long file of tokens."""

    def __init__(self, folder: Path, length: int = 1024) -> None:
        np.random.default_rng(0).integers(50_000, size=10_000_000, dtype=np.uint16).tofile(folder / "tokens")
        self.tokens, self.length = np.memmap(folder / "tokens", np.uint16, "r"), length

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index: int) -> Any:
        window = self.tokens[index * self.length : (index + 1) * self.length + 1].astype(np.int64)
        return torch.from_numpy(window[:-1]), torch.from_numpy(window[1:])


class TwoWindows(Windows):
    def __getitem__(self, index: int) -> Any:
        start = index * self.length
        x = torch.from_numpy(self.tokens[start : start + self.length].astype(np.int64))
        y = torch.from_numpy(self.tokens[start + 1 : start + 1 + self.length].astype(np.int64))
        return x, y


class WindowAsDict(Windows):
    def __getitem__(self, index: int) -> Any:
        ids = torch.tensor(np.array(self.tokens[index * self.length : (index + 1) * self.length]), dtype=torch.long)
        return {"input_ids": ids, "labels": ids.clone()}


def tokenized() -> Any:
    import datasets

    ids = np.random.default_rng(0).integers(50_000, size=(8000, 128))
    return datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids[:, 0] % 2})


def _chosen_columns(folder: Path) -> Any:
    table = tokenized().add_column("text", ["some words"] * 8000).train_test_split(0.1, seed=0)["train"]
    table.set_format("torch", columns=["input_ids", "attention_mask", "labels"])
    return table


def _fold(convert: Any) -> Any:
    rows = convert(np.random.default_rng(0).permutation(ROWS)[: ROWS * 4 // 5])
    table = TensorDataset(torch.randn(ROWS, 32), torch.randint(10, (ROWS,)))
    return table, {"sampler": SubsetRandomSampler(rows)}


# By job, then by spelling: what makes the dataset in a folder, perhaps with the loader's other arguments.
DATASETS = {
    "arrays": {"tensor": Table, "from_numpy": FromNumpy, "standardised": Standardised},
    "dicts": {
        "arrays": lambda folder: random_split(AsDict(folder), [0.9, 0.1])[0],
        "encodings": lambda folder: random_split(Encodings(), [0.9, 0.1])[0],
    },
    "frames": {"row": Frame, "places": FrameByPlace, "series": FrameAndSeries},
    "windows": {"one": Windows, "two": TwoWindows, "dict": WindowAsDict},
    "hub-tokens": {
        "shuffle": lambda folder: tokenized().shuffle(seed=0).with_format("torch"),
        "select": lambda folder: tokenized().with_format("torch").select(range(0, 8000, 2)),
        "columns": _chosen_columns,
    },
    "folds": {
        "list": lambda folder: _fold(np.ndarray.tolist),
        "array": lambda folder: _fold(np.asarray),
        "tensor": lambda folder: _fold(torch.from_numpy),
    },
}
