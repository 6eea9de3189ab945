"""torchvision's own datasets, read with their transform fused."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderpool._common import Substitute
from loaderpool.torch._unpatched import Locator, is_unpatched

from .fused import Fused

Load = Callable[[Fused], Any]


def _from_folder(dataset: Any, index: Any) -> tuple[Load, Any] | None:
    folder = sys.modules["torchvision.datasets.folder"]
    loader, backend = dataset.loader, sys.modules["torchvision"].get_image_backend()
    if loader not in (folder.default_loader, folder.pil_loader) or backend != "PIL":
        return None
    if not loader.__code__.co_filename == folder.pil_loader.__code__.co_filename == folder.__file__:  # patched
        return None
    path, target = dataset.samples[index]

    def load(fused: Fused) -> Any:
        with open(path, "rb") as file:
            return fused.of_file(file)

    return load, target


def _from_cifar(dataset: Any, index: Any) -> tuple[Load, Any] | None:
    pixels = dataset.data[index]
    if type(pixels) is not np.ndarray or pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        return None
    return lambda fused: fused.of_array(pixels), dataset.targets[index]


def _from_mnist(dataset: Any, index: Any) -> tuple[Load, Any] | None:
    pixels = dataset.data[index]
    if type(pixels) is not torch.Tensor or pixels.dtype is not torch.uint8 or pixels.ndim != 2 or not pixels.numel():
        return None
    array = pixels.numpy()
    return lambda fused: fused.of_array(array), int(dataset.targets[index])


_READERS = {
    **dict.fromkeys(["DatasetFolder", "ImageFolder", "ImageNet"], _from_folder),
    **dict.fromkeys(["CIFAR10", "CIFAR100"], _from_cifar),
    **dict.fromkeys(["MNIST", "FashionMNIST", "KMNIST", "EMNIST"], _from_mnist),
}


class FusedImages(Substitute):
    """Everything is looked up afresh for each sample, since the user's code may change it in between."""

    name = "torchvision's steps are fused"

    def __init__(self, dataset: Any, locator: Locator, defer: bool) -> None:
        self._dataset, self._locator, self._defer = dataset, locator, defer
        # By id, and each value keeps its key's object alive.
        self._readers: dict[int, tuple[Any, Any]] = {}
        self._fused: dict[int, Fused] = {}

    def _find(self, index: Any) -> tuple[Any, Any, Fused, Load, Any] | None:
        try:
            part, place = self._locator.locate(self._dataset, index)
            if (known := self._readers.get(id(part))) is None:
                exact = type(part).__module__.startswith("torchvision.datasets.") and is_unpatched(part, "__getitem__")
                known = self._readers[id(part)] = _READERS.get(type(part).__name__) if exact else None, part
            if known[0] is None or part.transform is None or (found := known[0](part, place)) is None:
                return None
        except (AttributeError, LookupError, TypeError, ValueError):  # the dataset will say what is wrong
            return None
        if (fused := self._fused.get(id(part.transform))) is None:
            if len(self._fused) > len(self._readers):  # some have been replaced
                self._fused = {}
            fused = self._fused[id(part.transform)] = Fused(part.transform, self._defer)
        return part, place, fused, found[0], found[1]

    def __getitem__(self, index: Any) -> Any:
        if (found := self._find(index)) is None:
            return self._dataset[index]
        part, _, fused, load, target = found
        image = load(fused)
        return image, target if part.target_transform is None else part.target_transform(target)

    def agrees(self, index: Any) -> bool | None:
        if (found := self._find(index)) is None or not found[2].runs():
            return None
        part, place, fused, load, target = found
        bare = copy.copy(part)
        bare.transform = bare.target_transform = None
        image, their_target = bare[place]
        same_target = type(target) is type(their_target) and bool(np.array_equal(target, their_target))
        return same_target and fused.agrees(image, load)
