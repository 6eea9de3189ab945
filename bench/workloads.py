"""The work that every loader is given."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np


def _leaf(array: np.ndarray, tensors: bool) -> Any:
    if not tensors:
        return array
    import torch

    return torch.from_numpy(array).clone()


def tabular(rng: np.random.Generator, index: int, tensors: bool) -> Any:
    return _leaf(rng.random(32, np.float32), tensors), index


def tokens(rng: np.random.Generator, index: int, tensors: bool) -> Any:
    return {name: _leaf(rng.integers(50_000, size=512), tensors) for name in ("input_ids", "attention_mask", "labels")}


def ragged(rng: np.random.Generator, index: int, tensors: bool) -> Any:
    count = rng.integers(1, 20)
    arrays = {
        "boxes": rng.random((count, 4), np.float32),
        "labels": rng.integers(80, size=count),
        "area": rng.random(count),
    }
    return {name: _leaf(array, tensors) for name, array in arrays.items()}


def images(rng: np.random.Generator, index: int, tensors: bool) -> Any:
    return _leaf(rng.random((3, 224, 224), np.float32), tensors), index


@cache
def _samples(make: Callable[..., Any], count: int, tensors: bool) -> list[Any]:
    rng = np.random.default_rng(0)
    return [make(rng, index, tensors) for index in range(count)]


class InMemory:
    """Goes round `distinct` samples. The large ones come to several times any CPU cache."""

    def __init__(self, make: Callable[..., Any], distinct: int, size: int, tensors: bool) -> None:
        self.recipe = make, distinct, size, tensors
        self.samples, self.distinct, self.size = _samples(make, distinct, tensors), distinct, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % self.distinct]

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, self.recipe


class Sleepy:
    def __init__(self, seconds: list[float], tensors: bool) -> None:
        self.seconds, self.tensors = seconds, tensors

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds[index])
        return _leaf(np.full(32, index, np.float32), self.tensors), index


def uneven(size: int, tensors: bool, folder: Path) -> Sleepy:
    slow = set(random.Random(0).sample(range(size), size // 50))
    return Sleepy([0.1 if index in slow else 0.001 for index in range(size)], tensors)


def storage(size: int, tensors: bool, folder: Path) -> Sleepy:
    return Sleepy([0.01] * size, tensors)


class Jpegs:
    """ImageNet's usual training transform, on 500 x 375 pictures of about its file size."""

    def __init__(self, size: int, tensors: bool, folder: Path) -> None:
        import torch
        from PIL import Image
        from torchvision.transforms import v2

        self.size, self.tensors, self.paths = size, tensors, [folder / f"{number}.jpg" for number in range(64)]
        for number, path in enumerate(self.paths):
            if not path.exists():
                noise = np.random.default_rng(number).integers(256, size=(94, 125, 3), dtype=np.uint8)
                Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)
        steps = [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
        ]
        self.transform = v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        with Image.open(self.paths[index % len(self.paths)]) as picture:
            pixels = self.transform(picture.convert("RGB"))
        return pixels if self.tensors else pixels.numpy(), index


def stack_by_hand(samples: list[Any]) -> Any:
    pixels, labels = zip(*samples)
    if isinstance(pixels[0], np.ndarray):
        return np.stack(pixels), np.array(labels)
    import torch

    return torch.stack(pixels), torch.tensor(labels)


@dataclass(frozen=True)
class Workload:
    title: str
    dataset: Callable[[int, bool, Path], Any]
    batch_size: int
    batches: int
    collate_fn: Callable[[Any], Any] | None = None
    tensors: bool = True
    workers: int = 2
    persistent: bool = True
    first_only: bool = False  # time `next(iter(loader))`
    sleeps: bool = False
    random: bool = False  # peers draw other augmentations, so only labels and shapes can be compared
    options: dict[str, Any] = field(default_factory=dict)  # ours alone

    def make(self, folder: Path, tensors: bool | None = None) -> Any:
        return self.dataset(self.batch_size * self.batches, self.tensors if tensors is None else tensors, folder)


def in_memory(make: Callable[..., Any], distinct: int) -> Callable[[int, bool, Path], Any]:
    return lambda size, tensors, folder: InMemory(make, distinct, size, tensors)


_TABULAR, _TOKENS, _IMAGES = in_memory(tabular, 8192), in_memory(tokens, 8192), in_memory(images, 512)

WORKLOADS = {
    "tabular": Workload("tabular", _TABULAR, 32, 1000),
    "tokens": Workload("tokens", _TOKENS, 32, 1000),
    "ragged": Workload("ragged", in_memory(ragged, 2048), 16, 80, collate_fn=list),
    "images": Workload("images", _IMAGES, 64, 40),
    "stack": Workload("images, hand-written collate", _IMAGES, 64, 40, collate_fn=stack_by_hand),
    "fresh": Workload("images, new workers each epoch", _IMAGES, 64, 40, persistent=False),
    "first": Workload("next(iter(loader))", _TABULAR, 32, 100, persistent=False, first_only=True),
    "jpeg": Workload("JPEG and augmentation", Jpegs, 32, 20, random=True),
    "uneven": Workload("uneven samples", uneven, 4, 600, workers=8, sleeps=True, options={"seed": 0}),
    "storage": Workload("slow storage", storage, 32, 20, sleeps=True, options={"threads_per_worker": 16}),
    "tabular-keyed": Workload("tabular, with seed", _TABULAR, 32, 1000, options={"seed": 0}),
    "tokens-keyed": Workload("tokens, with seed", _TOKENS, 32, 1000, options={"seed": 0}),
    "ragged-keyed": Workload("ragged, with seed", in_memory(ragged, 2048), 16, 80, list, options={"seed": 0}),
    "images-keyed": Workload("images, with seed", _IMAGES, 64, 40, options={"seed": 0}),
    "tabular-numpy": Workload("tabular, NumPy", _TABULAR, 32, 1000, tensors=False),
    "tokens-numpy": Workload("tokens, NumPy", _TOKENS, 32, 1000, tensors=False),
    "images-numpy": Workload("images, NumPy", _IMAGES, 64, 40, tensors=False),
}
