"""Image datasets that people write themselves, each job in the spellings that tutorials and repositories have."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset, random_split
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.models import EfficientNet_B0_Weights, ResNet50_Weights
from torchvision.transforms import v2

from bench.photographs import MEAN, STD, pipeline, write_files


class Photos(Dataset):
    def __init__(self, folder: Path, transform: Any) -> None:
        self.paths, self.transform = write_files(folder), transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.paths[index]).convert("RGB")
        if self.transform is not None:
            image = self.transform(image)
        return image, index % 4


class FromFrame(Photos):
    def __init__(self, folder: Path, transform: Any) -> None:
        super().__init__(folder, transform)
        self.frame = pd.DataFrame({"file": map(str, self.paths), "label": np.arange(len(self)) % 4})

    def __getitem__(self, index: int) -> Any:
        row = self.frame.iloc[index]
        with open(row["file"], "rb") as file:
            image = Image.open(file).convert("RGB")
        return {"image": self.transform(image), "label": torch.tensor(row["label"])}


class Upright(Photos):
    def __getitem__(self, index: int) -> Any:
        with Image.open(io.BytesIO(self.paths[index].read_bytes())) as image:
            return self.transform(ImageOps.exif_transpose(image).convert("RGB")), index % 4


class ComposesEachTime(Photos):
    def __getitem__(self, index: int) -> Any:
        transform = v1.Compose([v1.Resize((224, 224)), v1.ToTensor(), v1.Normalize(MEAN, STD)])
        return transform(Image.open(self.paths[index])), index % 4


class WithPaths(ImageFolder):
    def __getitem__(self, index: int) -> Any:
        return *super().__getitem__(index), index


class Transformed(Dataset):
    def __init__(self, subset: Any, transform: Any) -> None:
        self.subset, self.transform = subset, transform

    def __len__(self) -> int:
        return len(self.subset)

    def __getitem__(self, index: int) -> Any:
        image, label = self.subset[index]
        return self.transform(image), label


class Preset:
    def __init__(self) -> None:
        self.transforms = pipeline("v1")

    def __call__(self, image: Any) -> Any:
        return self.transforms(image)


class Decoded(Photos):
    def __getitem__(self, index: int) -> Any:
        return self.transform(decode_image(str(self.paths[index]), ImageReadMode.RGB)), index % 4


class DecodedWithLabel(Photos):
    def __getitem__(self, index: int) -> Any:
        return self.transform(decode_image(str(self.paths[index])), index % 4)


class Small(Dataset):
    def __init__(self, shape: tuple[int, ...], transform: Any) -> None:
        self.data, self.transform = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), transform
        self.targets = [number % 10 for number in range(shape[0])]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


class SmallUnconverted(Small):
    def __getitem__(self, index: int) -> Any:
        return self.transform(self.data[index]), self.targets[index]


def _folder(folder: Path, transform: Any = None, kind: Any = ImageFolder) -> Any:
    write_files(folder)
    return kind(folder, transform)


def _hub(folder: Path) -> Any:
    import datasets

    files = [{"bytes": path.read_bytes(), "path": None} for path in write_files(folder)]
    table = datasets.Dataset.from_dict({"image": files, "label": np.arange(len(files)) % 4})
    return table.cast_column("image", datasets.Image())


def _hub_set_transform(folder: Path) -> Any:
    table, transform = _hub(folder), pipeline("v1")

    def prepare(batch: Any) -> Any:
        return {"pixel_values": [transform(image.convert("RGB")) for image in batch["image"]], "label": batch["label"]}

    table.set_transform(prepare)
    return table


def _hub_with_transform(folder: Path) -> Any:
    transform = pipeline("v2")

    def prepare(batch: Any) -> Any:
        batch["pixel_values"] = [transform(image) for image in batch.pop("image")]
        return batch

    return _hub(folder).shuffle(seed=0).with_transform(prepare)


def _on_tensors(*first: Any, last: tuple[Any, ...] = ()) -> Any:
    steps = first or (v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip())
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), *last])


def _timm(**options: Any) -> Any:
    import timm.data

    return timm.data.create_transform(224, is_training=True, **options)


_CROP = v2.RandomResizedCrop((224, 224)), v2.RandomHorizontalFlip()
_CIFAR = 12_800, 32, 32, 3

# By job, then by spelling: what makes the dataset in a folder.
DATASETS = {
    "own": {
        "convert": lambda folder: Photos(folder, pipeline("v1")),
        "v2": lambda folder: Photos(folder, pipeline("v2")),
        "frame": lambda folder: FromFrame(folder, pipeline("v1")),
        "exif": lambda folder: Upright(folder, pipeline("evaluation")),
        "compose": lambda folder: ComposesEachTime(folder, None),
    },
    "wrapped": {
        "subclass": lambda folder: _folder(folder, pipeline("v1"), WithPaths),
        "split": lambda folder: Transformed(random_split(_folder(folder), [0.9, 0.1])[0], pipeline("v1")),
        "preset": lambda folder: _folder(folder, Preset()),
    },
    "hub-images": {"set_transform": _hub_set_transform, "with_transform": _hub_with_transform},
    "small": {
        "fromarray": lambda folder: Small(_CIFAR, pipeline("cifar")),
        "grey": lambda folder: Small((12_800, 28, 28), v1.Compose([v1.ToTensor(), v1.Normalize([0.1], [0.3])])),
        "ToPILImage": lambda folder: SmallUnconverted(_CIFAR, v1.Compose([v1.ToPILImage(), pipeline("cifar")])),
    },
    "weights": {
        "own": lambda folder: Photos(folder, ResNet50_Weights.DEFAULT.transforms()),
        "folder": lambda folder: _folder(folder, EfficientNet_B0_Weights.DEFAULT.transforms()),
    },
    "to-image": {
        "own": lambda folder: Photos(folder, _on_tensors(v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), *_CROP)),
        "folder": lambda folder: _folder(folder, _on_tensors(v2.PILToTensor(), *_CROP, last=(v2.ToPureTensor(),))),
        "evaluation": lambda folder: Photos(folder, _on_tensors(v2.ToImage(), v2.Resize(256), v2.CenterCrop(224))),
    },
    "decode-image": {
        "image": lambda folder: Decoded(folder, _on_tensors()),
        "label": lambda folder: DecodedWithLabel(folder, _on_tensors(v2.ToImage(), *_CROP)),
    },
    "recipes": {
        "timm": lambda folder: Photos(folder, _timm()),
        "randaugment": lambda folder: Photos(folder, _timm(auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25)),
        "erasing": lambda folder: Photos(folder, v1.Compose([pipeline("v1"), v1.RandomErasing()])),
    },
}
