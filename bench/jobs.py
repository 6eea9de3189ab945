"""Jobs as people write them for torch's loader. Only the import changes."""

import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import photographs, workloads

Made = tuple[Any, dict[str, Any]]  # the dataset, and the loader's other arguments


def table(folder: Path) -> Made:
    import torch
    from torch.utils.data import TensorDataset, random_split

    torch.manual_seed(0)
    whole = TensorDataset(torch.randn(200_000, 32), torch.randint(10, (200_000,)))
    return random_split(whole, [0.9, 0.1])[0], {"shuffle": True}


def own(module: str, job: str, spelling: str, folder: Path) -> Made:
    made = importlib.import_module(f"bench.{module}").DATASETS[job][spelling](folder)
    return made if type(made) is tuple else (made, {"shuffle": True})


def tokenizing(folder: Path) -> Made:
    """The paragraphs of Python's own help, and a vocabulary that was learnt from them."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    texts = [part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 100]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Whitespace()
    learner.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["[PAD]"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=learner, pad_token="[PAD]")

    def collate(batch: list[str]) -> Any:
        return tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt")

    return random.Random(0).choices(texts, k=3200), {"shuffle": True, "collate_fn": collate}


def graphs(folder: Path) -> Made:
    """About the size of molecules."""
    import torch
    from torch_geometric.data import Batch, Data

    torch.manual_seed(0)
    sizes = torch.randint(10, 40, (8000,)).tolist()
    data = [Data(torch.randn(n, 9), torch.randint(n, (2, 2 * n)), torch.randn(2 * n, 3), torch.rand(1)) for n in sizes]
    return data, {"shuffle": True, "collate_fn": Batch.from_data_list}


def rows(size: int, **arguments: Any) -> Callable[[Path], Made]:
    return lambda folder: (workloads.InMemory(workloads.tabular, 8192, size, True), arguments)


def large_rows(folder: Path) -> Made:
    return workloads.InMemory(workloads.images, 512, 4096, True), {}


class Indexed:
    """A class of the user's own. It has no shortcut where its keys are batches, or its rows require grad."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> Any:
        return tuple(tensor[index] for tensor in self.tensors)


def indexed_by_batch(own_class: bool, as_arrays: bool, folder: Path) -> Made:
    """The sampler gives a batch's indices as one key, and the dataset gathers the rows itself."""
    import torch
    from torch.utils.data import BatchSampler, RandomSampler, TensorDataset

    torch.manual_seed(0)
    whole = (Indexed if own_class else TensorDataset)(torch.randn(40_000, 48), torch.randint(9, (40_000,)))
    if as_arrays:
        return whole, {"sampler": np.array_split(np.random.default_rng(0).permutation(len(whole)), 80)}
    return whole, {"sampler": BatchSampler(RandomSampler(whole), 512, drop_last=False)}


def with_gradients(own_class: bool, folder: Path) -> Made:
    import torch
    from torch.utils.data import TensorDataset

    torch.manual_seed(0)
    columns = [torch.randn(6000, size, requires_grad=True) for size in (3, 1)]
    return (Indexed if own_class else TensorDataset)(*columns), {"shuffle": True}


@dataclass(frozen=True)
class Job:
    title: str
    make: Callable[[Path], Made]
    batch_size: int | None
    workers: tuple[int, ...] = (0, 1, 2)
    options: dict[str, Any] = field(default_factory=dict)  # ours alone


def image_job(title: str, pipeline: str) -> Job:
    return Job(f"`ImageFolder`, {title}", partial(photographs.image_folder, pipeline), 32, (0, 2))


JOBS = {
    "photos": Job(
        "A class of one's own, ImageNet's training steps", partial(own, "own_images", "own", "convert"), 32, (0, 2)
    ),
    "imagenet": image_job("the same steps", "v1"),
    "imagenet-v2": image_job("the same in torchvision's v2", "v2"),
    "evaluation": image_job("`Resize` and `CenterCrop`", "evaluation"),
    "jitter": image_job("training with `ColorJitter`", "jitter"),
    "randaugment": image_job("training with `RandAugment`", "randaugment"),
    "cifar": Job("CIFAR, with a padded crop and a flip", photographs.cifar, 128, (0, 2)),
    "table": Job("`random_split` of a `TensorDataset`", table, 4096),
    "table-256": Job("`random_split` of a `TensorDataset`", table, 256),
    "rows": Job("A class of one's own over arrays", partial(own, "own_tables", "arrays", "tensor"), 256),
    "mapped": Job("Memory-mapped tokens", partial(own, "own_tables", "windows", "one"), 32),
    "tokenizer": Job("A fast tokenizer in `collate_fn`", tokenizing, 32),
    "arrow": Job("A tokenized Hugging Face table", partial(own, "own_tables", "hub-tokens", "shuffle"), 32),
    "graphs": Job("PyTorch Geometric graphs", graphs, 64),
}

# Code that people write themselves: its title, its batch size, and the names of its spellings.
_OWN_IMAGES = {
    "own": ("`Image.open`, then a `Compose`", 32, "convert v2 frame exif compose"),
    "wrapped": ("`ImageFolder` in a subclass or a wrapper, or with a preset object", 32, "subclass split preset"),
    "hub-images": ("A Hugging Face table of images", 32, "set_transform with_transform"),
    "small": ("Small images in an array", 128, "fromarray grey ToPILImage"),
    "weights": ("`weights.transforms()`", 32, "own folder"),
    "to-image": ("v2, with `ToImage` first", 32, "own folder evaluation"),
    "decode-image": ("v2, after `decode_image`", 32, "image label"),
    "recipes": ("timm's recipe, RandAugment, random erasing", 32, "timm randaugment erasing"),
}
_OWN_TABLES = {
    "arrays": ("Rows of arrays, made tensors", 256, "tensor from_numpy standardised"),
    "dicts": ("A dict of them, behind `random_split`", 256, "arrays encodings"),
    "frames": ("`frame.iloc[i]`", 256, "row places series"),
    "windows": ("Windows of a token memmap", 32, "one two dict"),
    "hub-tokens": ("A tokenized Hugging Face table, shuffled or selected", 32, "shuffle select columns"),
    "folds": ("`SubsetRandomSampler`", 256, "list array tensor"),
}
SPELLINGS = {
    f"{job}/{spelling}": Job(title, partial(own, module, job, spelling), batch_size, (workers,))
    for module, jobs, workers in (("own_images", _OWN_IMAGES, 2), ("own_tables", _OWN_TABLES, 0))
    for job, (title, batch_size, spellings) in jobs.items()
    for spelling in spellings.split()
}

# What the loader itself costs, where there is next to no work and no worker.
OVERHEADS = {
    "inline": Job("Default collation", rows(32_000), 32, (0,)),
    "inline-seed": Job("The same, with `seed`", rows(32_000), 32, (0,), {"seed": 0}),
    "inline-stack": Job("`torch.stack` in `collate_fn`", rows(32_000, collate_fn=workloads.stack_by_hand), 32, (0,)),
    "inline-one": Job("Default collation", rows(8000), 1, (0,)),
    "inline-unbatched": Job("No batching", rows(8000), None, (0,)),
    "inline-large": Job("No batching, samples of 600 kB", large_rows, None, (0,)),
    "inline-keys": Job("A `BatchSampler` as `sampler`", partial(indexed_by_batch, False, False), None, (0,)),
    "inline-keys-own": Job("The same, with a class of one's own", partial(indexed_by_batch, True, False), None, (0,)),
    "inline-arrays": Job("Arrays of indices as keys", partial(indexed_by_batch, False, True), None, (0,)),
    "inline-arrays-own": Job("The same, with a class of one's own", partial(indexed_by_batch, True, True), None, (0,)),
    "inline-grad": Job("Rows that require grad", partial(with_gradients, False), 200, (0,)),
    "inline-grad-own": Job("The same, with a class of one's own", partial(with_gradients, True), 200, (0,)),
    "inline-epoch": Job("Epochs of one batch", rows(32, shuffle=True), 32, (0,)),
}

ALL = JOBS | SPELLINGS | OVERHEADS
