"""Image jobs, on files that are cut from the photographs which scikit-learn and matplotlib ship."""

import random
from pathlib import Path
from typing import Any

import numpy as np

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILES = 640


def write_files(folder: Path) -> list[Path]:
    """ImageNet's usual sizes, at about its 100 kB, and four in five without chroma subsampling."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos = [*map(Image.fromarray, load_sample_images().images), Image.open(get_sample_data("grace_hopper.jpg"))]
    rng, paths = random.Random(0), [folder / f"class{number % 4}/{number}.jpg" for number in range(FILES)]
    for path in paths:
        photo, size = rng.choice(photos), rng.choice([(500, 375)] * 3 + [(500, 333), (375, 500)])
        box = rng.randrange(20), rng.randrange(20), photo.width - rng.randrange(20), photo.height - rng.randrange(20)
        path.parent.mkdir(exist_ok=True)
        photo.resize(size, box=box).save(path, quality=96, subsampling=0 if rng.random() < 0.8 else 2)
    return paths


def pipeline(name: str) -> Any:
    import torch
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    head, tail = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip()], [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    if name == "v2":
        to_float = v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
        return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *to_float, v2.Normalize(MEAN, STD)])
    steps = {
        "v1": head,
        "evaluation": [v1.Resize(256), v1.CenterCrop(224)],
        "jitter": [*head, v1.ColorJitter(0.4, 0.4, 0.4)],
        "randaugment": [*head, v1.RandAugment()],
        "cifar": [v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip()],
    }
    return v1.Compose(steps[name] + tail)


def image_folder(name: str, folder: Path) -> tuple[Any, dict[str, Any]]:
    from torchvision.datasets import ImageFolder

    write_files(folder)
    return ImageFolder(folder, pipeline(name)), {"shuffle": True}


def cifar(folder: Path) -> tuple[Any, dict[str, Any]]:
    """torchvision's class, with random pixels laid out as it lays out the real ones."""
    from torchvision.datasets import CIFAR10, VisionDataset

    dataset = CIFAR10.__new__(CIFAR10)
    VisionDataset.__init__(dataset, folder, transform=pipeline("cifar"))
    dataset.data = (
        np.random.default_rng(0).integers(256, size=(12_800, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    )
    dataset.targets = [number % 10 for number in range(len(dataset.data))]
    return dataset, {"shuffle": True}
