"""torchvision's own datasets, read with their transform fused."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderpool._batch import SharedList
from loaderpool._compat import Originals
from loaderpool._errors import raise_if_from_handler
from loaderpool.torch._locator import PLAIN_SEQUENCES, Locator

from . import originals
from .fused import Fused

Load = Callable[[Fused], Any]  # NotImplemented leaves the sample to the dataset
Reader = Callable[[Any, Any], tuple[Load, Any] | None]

_PLAIN = PLAIN_SEQUENCES | {np.memmap, SharedList}


def _from_folder(dataset: Any, index: Any) -> tuple[Load, Any] | None:
    folder = sys.modules["torchvision.datasets.folder"]
    loader, backend = dataset.loader, sys.modules["torchvision"].get_image_backend()
    if loader not in (folder.default_loader, folder.pil_loader) or backend != "PIL":
        return None
    if not (type(dataset.samples) in _PLAIN and originals.jpeg_is_intact()):
        return None
    path, target = dataset.samples[index]

    def load(fused: Fused) -> Any:
        with open(path, "rb") as file:
            return fused.of_file(file)

    return load, target


def _from_cifar(dataset: Any, index: Any) -> tuple[Load, Any] | None:
    if type(dataset.data) not in _PLAIN or type(dataset.targets) not in _PLAIN:
        return None
    pixels = dataset.data[index]
    if type(pixels) is not np.ndarray or pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        return None
    return lambda fused: fused.of_array(pixels), dataset.targets[index]


def _from_mnist(dataset: Any, index: Any) -> tuple[Load, Any] | None:
    if type(dataset.data) not in _PLAIN or type(dataset.targets) not in _PLAIN:
        return None
    pixels = dataset.data[index]
    if type(pixels) is not torch.Tensor or pixels.dtype is not torch.uint8 or pixels.ndim != 2 or not pixels.numel():
        return None
    array = pixels.numpy()
    return lambda fused: fused.of_array(array), int(dataset.targets[index])


_READERS = {
    **dict.fromkeys(["DatasetFolder", "ImageFolder", "ImageNet"], (_from_folder, originals.FOLDER)),
    **dict.fromkeys(["CIFAR10", "CIFAR100"], (_from_cifar, originals.CIFAR)),
    **dict.fromkeys(["MNIST", "FashionMNIST", "KMNIST", "EMNIST"], (_from_mnist, originals.MNIST)),
}


class Readers:
    """Stands in for the dataset. Unlike the hooks, it works without workers, and writes straight into the batch.

    The user's code may change anything, so data and settings are read for each sample, and functions each batch.
    """

    def __init__(self, dataset: Any, defer: bool) -> None:
        self._dataset, self._locator, self._defer = dataset, Locator(), defer
        # By id. The values of `_methods` and `fused` keep the keys' objects alive.
        self._methods: dict[int, Originals] = {}
        self._readers: dict[int, Reader | None] = {}  # for this batch
        self.fused: dict[int, Fused] = {}
        self._examined: set[Fused] = set()  # for this batch

    def start_batch(self) -> None:
        self._locator, self._readers, self._examined = Locator(), {}, set()

    def _reader_of(self, part: Any) -> Reader | None:
        if (methods := self._methods.get(id(part))) is None:
            methods = self._methods[id(part)] = Originals.of(part, "__getitem__", "__getitems__")
        if not (type(part).__module__.startswith("torchvision.datasets.") and type(part).__name__ in _READERS):
            return None
        reader, functions = _READERS[type(part).__name__]
        return reader if methods.are_intact() and functions.are_intact() else None

    def _find(self, index: Any) -> tuple[Any, Any, Fused, Load, Any] | None:
        try:
            part, place = self._locator.locate(self._dataset, index)
            if id(part) not in (readers := self._readers):
                readers[id(part)] = self._reader_of(part)
            if (read := readers[id(part)]) is None or part.transform is None or (found := read(part, place)) is None:
                return None
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # the dataset will say what is wrong
            raise_if_from_handler(error)
            return None
        if (fused := self.fused.get(id(part.transform))) is None:
            if len(self.fused) > len(self._methods):  # some have been replaced
                self.fused = {}
            fused = self.fused[id(part.transform)] = Fused(part.transform, self._defer)
        if fused not in self._examined:
            fused.examine_for_batch()
            self._examined.add(fused)
        return part, place, fused, found[0], found[1]

    def __getitem__(self, index: Any) -> Any:
        if (found := self._find(index)) is None:
            return self._dataset[index]
        part, _, fused, load, target = found
        if (image := load(fused)) is NotImplemented:
            return self._dataset[index]
        return image, target if part.target_transform is None else part.target_transform(target)

    def agrees(self, index: Any) -> bool | None:
        if (found := self._find(index)) is None or not found[2]._runs():
            return None
        part, place, fused, load, target = found
        bare = copy.copy(part)
        bare.transform = bare.target_transform = None
        image, their_target = bare[place]
        same_target = type(target) is type(their_target) and bool(np.array_equal(target, their_target))
        return same_target and fused._agrees(image, load)
