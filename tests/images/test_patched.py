"""A shortcut stands down for a program that has replaced any function that it stands in for."""

import contextlib
import functools
import random
import sys
from types import FunctionType, ModuleType
from unittest import mock

import pytest
import torch
import torch.utils.data as stock
import torchvision.transforms as v1
import torchvision.transforms.functional as F1
import torchvision.transforms.v2.functional as F2
from imaging import MEAN, STD, encoded, opened, outcome, photo
from PIL import Image, ImageOps, JpegImagePlugin
from timm.data import transforms as timm
from torchvision import datasets, tv_tensors
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY

from loaderpool.torch import DataLoader, fuse

FILE = encoded(photo(40, 30))


def steps_of(kit):
    return [
        *(kit.RandomResizedCrop(20), kit.Resize(18), kit.CenterCrop(22), kit.Pad(1), kit.RandomCrop(16, 2)),
        *(kit.RandomHorizontalFlip(1), kit.RandomVerticalFlip(1)),
    ]


PIPELINES = {
    "v1": v1.Compose([*steps_of(v1), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "v1 bytes": v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)]),
    "v2": v2.Compose([*steps_of(v2), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]),
    "v2 bytes": v2.Compose([v2.PILToTensor(), v2.ConvertImageDtype(), v2.Normalize(MEAN, STD), v2.ToPureTensor()]),
    "v2 on tensors": v2.Compose(
        [v2.ToImage(), *steps_of(v2), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    ),
    "v1 colour": v1.Compose([v1.ColorJitter(0.4, 0.4, 0.4), v1.ToTensor()]),
    "v2 colour": v2.Compose([v2.ColorJitter(0.4, 0.4, 0.4), v2.ToImage()]),
    "weights": ResNet18_Weights.DEFAULT.transforms(crop_size=20, resize_size=18),
    "timm": v1.Compose([timm.RandomResizedCropAndInterpolation(16), timm.MaybeToTensor()]),
}


class Files:
    """Makes torchvision's datasets over a few images. The constructors of CIFAR and MNIST want their real files."""

    def __init__(self, root):
        (root / "class").mkdir()
        for number in range(4):
            (root / f"class/{number}.jpg").write_bytes(encoded(photo(40, 30, number)))
        self.root = root

    def folder(self, transform):
        return datasets.ImageFolder(self.root, transform)

    def cifar(self, transform, kind=datasets.CIFAR10, convert=lambda data: data.numpy()):
        datasets.VisionDataset.__init__(dataset := kind.__new__(kind), self.root, transform=transform)
        pixels = torch.randint(256, (4, 30, 30, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        dataset.data, dataset.targets = convert(pixels), [0, 1, 2, 3]
        return dataset

    def mnist(self, transform):
        return self.cifar(transform, datasets.MNIST, lambda data: data[..., 0].contiguous())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("patched"))


def calls_of(action, owner, name):
    """The outcome and the number of calls, under a patch that looks as much like the original as it can."""
    calls, member = [], vars(owner).get(name, getattr(owner, name))
    old = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
    new = functools.wraps(old)(lambda *arguments, **named: calls.append(1) or old(*arguments, **named))
    with mock.patch.object(owner, name, type(member)(new) if old is not member else new):
        return outcome(action), len(calls)


# These only log, check a type or parse a header.
UNWATCHED = {
    *("_log_api_usage_once", "_is_pil_image", "_is_numpy", "_assert_image_tensor", "_is_tensor_a_torch_image"),
    *("_check_size", "_conv_type_shape", "_copy_info", "_ensure_mutable", "_tilesort", "isImageType"),
}


def places_called(action):
    """Each module or class, and name there, through which the libraries' Python code reaches a function of theirs."""
    found = set()

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event != "call" or not module.startswith(("PIL.Image", "torchvision.", "timm.")) or "tv_tensors" in module:
            return
        caller = frame.f_back
        modules = [value for value in caller.f_globals.values() if isinstance(value, ModuleType)]
        classes = [value for value in frame.f_globals.values() if isinstance(value, type)]
        for owner in sys.modules[caller.f_globals["__name__"]], *modules, *classes:
            for name in {*caller.f_code.co_names, frame.f_code.co_name} if owner in classes else caller.f_code.co_names:
                member = vars(owner).get(name)
                function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                if type(function) is FunctionType and function.__code__ is frame.f_code and name not in UNWATCHED:
                    found.add((owner, name))

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return sorted(found, key=repr)


@pytest.mark.parametrize("name", PIPELINES)
def test_fuse_follows_a_later_patch_of_any_function_that_the_steps_call(name):
    fused, image = fuse(transform := PIPELINES[name]), opened(FILE)
    places, bypassed = places_called(lambda: transform(image)), []
    assert len(places) > 8 and (shown := repr(fused)).startswith("fuse([")
    for owner, member in places:
        if calls_of(lambda: fused(image), owner, member) != calls_of(lambda: transform(image), owner, member):
            bypassed.append((owner, member))
        assert repr(fused) == shown
    assert not bypassed


READING = [
    *((Image, name) for name in ("open", "fromarray", "frombuffer", "_getdecoder")),
    *((Image.Image, name) for name in ("convert", "load", "resize")),
    *((JpegImagePlugin.JpegImageFile, name) for name in ("load", "load_read", "_open", "convert")),
    *((datasets.folder, "pil_loader"), (datasets.mnist, "_Image_fromarray"), (ImageOps, "expand")),
    *((kind, "__getitem__") for kind in (datasets.DatasetFolder, datasets.CIFAR10, datasets.MNIST, stock.Subset)),
    *((torch, name) for name in ("rand", "randint", "from_numpy")),
    (torch.Tensor, "uniform_"),
]


@pytest.mark.parametrize("kind", ["folder", "cifar", "mnist"])
def test_a_reader_follows_a_patch_between_epochs(kind, files):
    transform = v1.Compose([*steps_of(v1), v1.ToTensor()])
    dataset = stock.Subset(getattr(files, kind)(transform), [3, 1, 0])
    ours, theirs = DataLoader(dataset, 2), stock.DataLoader(dataset, 2)
    for owner, name in READING:
        expected = calls_of(lambda: list(theirs), owner, name)
        if expected[1]:
            assert calls_of(lambda: list(ours), owner, name) == expected, (owner, name)
    assert list(ours) and ours.stats().shortcut


def turned(function):
    return lambda *arguments, **named: function(*arguments, **named).rotate(90)


def drafted(*arguments):
    (image := JpegImagePlugin.jpeg_factory(*arguments)).draft("RGB", (20, 15))
    return image


@contextlib.contextmanager
def earlier_plugin():
    with mock.patch.object(Image, "ID", ["MINE", *Image.ID]), mock.patch.dict(Image.OPEN, MINE=(drafted, None)):
        yield


def kernel(function, kind, new):
    return mock.patch.dict(_KERNEL_REGISTRY[function], {kind: new})


def mirrored(old):
    return functools.wraps(old)(lambda tensor, **named: old(tensor, **named).flip(-1))


PATCHES = {
    "a mock": ("v1", lambda: mock.patch("torchvision.transforms.functional.hflip", side_effect=lambda image: image)),
    "a mocked module": ("v1", lambda: mock.patch.object(F1, "F_pil", mock.Mock(wraps=F1.F_pil, hflip=F1.vflip))),
    "a partial": ("v1", lambda: mock.patch.object(ImageOps, "expand", functools.partial(turned(ImageOps.expand)))),
    "a sibling": ("v1", lambda: mock.patch.object(F1, "hflip", F1.vflip)),
    "a v2 sibling": ("v2", lambda: mock.patch.object(F2, "horizontal_flip", F2.vertical_flip)),
    "a sibling's method": (
        "v1",
        lambda: mock.patch.object(v1.RandomHorizontalFlip, "forward", v1.RandomVerticalFlip.forward),
    ),
    "a base's method": ("v2", lambda: mock.patch.object(v2.Transform, "_call_kernel", lambda _, __, x, *a, **k: x)),
    "a sibling's kernel": ("v2", lambda: kernel(F2.horizontal_flip, Image.Image, F1.F_pil.vflip)),
    "a tensor's kernel": (
        "v2",
        lambda: kernel(F2.normalize, tv_tensors.Image, mirrored(_KERNEL_REGISTRY[F2.normalize][tv_tensors.Image])),
    ),
    "Image.open": ("timm", lambda: mock.patch.object(Image, "open", turned(Image.open))),
    "the JPEG plugin": ("v2", lambda: mock.patch.dict(Image.OPEN, JPEG=(drafted, Image.OPEN["JPEG"][1]))),
    "an earlier plugin": ("v2", earlier_plugin),
}


@pytest.mark.parametrize("name", PATCHES)
def test_every_way_to_patch_is_noticed_at_any_time(name, files):
    transform, patch = PIPELINES[PATCHES[name][0]], PATCHES[name][1]
    dataset, fused, plain = files.folder(transform), fuse(transform), outcome(lambda: transform(opened(FILE)))

    def run(kind):
        first = next(batches := iter(loader := kind(dataset, 2)))
        with patch():
            return [first, *batches, *loader, *kind(dataset, 2, num_workers=1)]

    assert outcome(lambda: run(DataLoader)) == outcome(lambda: run(stock.DataLoader))
    with patch():
        expected = outcome(lambda: transform(opened(FILE)))
        assert outcome(lambda: fused(FILE)) == outcome(lambda: fuse(transform)(FILE)) == expected != plain


def test_a_method_of_the_image_itself_is_called():
    fused, image = fuse(transform := PIPELINES["v1"]), opened(FILE)
    image.crop = turned(image.crop)
    assert outcome(lambda: fused(image)) == outcome(lambda: transform(image))


def test_a_batched_read_that_was_added_is_called(files):
    dataset = files.folder(PIPELINES["v1"])
    dataset.__getitems__ = lambda indices: indices
    assert next(iter(DataLoader(dataset, 4))).tolist() == [0, 1, 2, 3]


class Drawing(list):
    def __getitem__(self, index):
        return super().__getitem__(random.randrange(len(self)))


@pytest.mark.parametrize(
    ("kind", "name"), [("subset", "indices"), ("folder", "samples"), ("cifar", "targets"), ("table", "indices")]
)
def test_a_sequence_of_the_users_is_indexed_once_for_each_sample(kind, name, files):
    wholes = {"subset": files.folder(PIPELINES["v1"]), "table": stock.TensorDataset(torch.arange(4))}
    dataset = stock.Subset(wholes[kind], range(4)) if kind in wholes else getattr(files, kind)(PIPELINES["v1"])
    setattr(dataset, name, Drawing(getattr(dataset, name)))
    assert outcome(lambda: list(DataLoader(dataset, 2))) == outcome(lambda: list(stock.DataLoader(dataset, 2)))
