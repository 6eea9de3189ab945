"""torchvision's datasets, with only the import changed, against torch's loader."""

import os
import random
import struct
from functools import wraps

import numpy as np
import pytest
import torch
import torch.utils.data as stock
import torchvision.transforms as v1
from imaging import MEAN, STD, described, encoded, outcome, photo, random_file, random_pipeline
from support import full_text
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from loaderpool import Loader
from loaderpool.torch import DataLoader, fuse
from loaderpool.torch._images import draws

PIPELINES = {
    "v1": v1.Compose([v1.RandomResizedCrop(40), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5], [0.2])]),
    "v2": v2.Compose([v2.RandomCrop(28, 4, True), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
    "jitter": v1.Compose([v1.Resize(30), v1.CenterCrop(24), v1.ColorJitter(0.4, hue=0.1), v1.PILToTensor()]),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("images"), random.Random(0)
    for number in range(14):
        (folder := root / "train" / f"n{number % 3}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:02}.jpg").write_bytes(random_file(rng) if number % 2 else encoded(photo(99, 80, number)))
    torch.save(({f"n{number}": (f"class {number}",) for number in range(3)}, []), root / "meta.bin")
    (raw := root / "MNIST/raw").mkdir(parents=True)
    for name in "train", "t10k":
        (raw / f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 9, 28, 28) + rng.randbytes(9 * 784))
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 9) + bytes(range(9)))
    return root


def folder(root, transform, **options):
    return datasets.ImageFolder(root / "train", transform, **options)


def cifar(root, transform):
    """Its constructor wants the real files' checksums."""
    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(dataset, root, transform=transform, target_transform=float)
    dataset.data = np.random.default_rng(0).integers(256, size=(9, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    dataset.targets = list(range(9))
    return dataset


def nested(root, transform):
    foreign = [transform(photo(64, 64)), 1]
    whole = stock.ConcatDataset([folder(root, transform), [tuple(foreign)], folder(root, fuse(transform))])
    return stock.Subset(stock.Subset(whole, range(3, 25)), torch.tensor([0, 11, 21, -1, 5, 6, 13]))


DATASETS = [
    folder,
    cifar,
    nested,
    lambda root, transform: datasets.ImageNet(root, transform=transform),
    lambda root, transform: datasets.MNIST(root, transform=transform),
]


def assert_as_torch(dataset, *arguments, fused=True, **options):
    ours, theirs = DataLoader(dataset, *arguments, **options), stock.DataLoader(dataset, *arguments, **options)
    result = outcome(lambda: [list(ours), list(ours)])
    assert result == outcome(lambda: [list(theirs), list(theirs)]) and type(result[0]) is list
    assert ("torchvision's steps are fused" in (ours.stats().shortcut or "")) == fused


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("make", DATASETS)
@pytest.mark.sweep(5)
def test_batches_layouts_and_draws_are_torchs(root, make, pipeline, workers):
    assert_as_torch(make(root, PIPELINES[pipeline]), 4, True, num_workers=workers)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 3, "collate_fn": list}])
def test_samples_that_are_not_stacked_are_torchvisions(root, options):
    for seed in range(12):
        dataset = random.Random(seed).choice(DATASETS[:2])(root, random_pipeline(random.Random(seed)))
        ours, theirs = (kind(dataset, **options) for kind in (DataLoader, stock.DataLoader))
        assert outcome(lambda: list(ours)) == outcome(lambda: list(theirs)), seed  # noqa: B023


@pytest.mark.parametrize("kind", [tuple, torch.Tensor])
def test_a_collate_rule_gets_real_samples(root, kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: list(batch))
    assert_as_torch(folder(root, PIPELINES["v2"]), 4)


def test_images_of_unequal_size_are_explained_as_ever(root):
    with pytest.raises(RuntimeError, match="equal size") as caught:
        list(DataLoader(folder(root, v1.Compose([v1.Resize(20), v1.ToTensor()])), 14))
    assert "shape (3, " in full_text(caught.value)


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
@pytest.mark.sweep(2)
def test_what_a_seed_gives_is_the_same(root, kind, options):
    fast, plain = (
        kind(folder(root, PIPELINES["v1"]), 4, True, seed=1, **each) for each in (options, {"shortcuts": False})
    )
    assert described([batch[0] for batch in fast]) == described([batch[0] for batch in plain])
    assert fast.stats().shortcut and not plain.stats().shortcut


def test_on_threads(root):
    dataset = folder(root, v1.Compose([v1.Resize((20, 20)), v1.ToTensor()]))
    loader = DataLoader(dataset, 4, num_workers=1, threads_per_worker=3)
    assert described(list(loader)) == described(list(stock.DataLoader(dataset, 4))) and loader.stats().shortcut


def test_what_is_not_exactly_known_takes_the_ordinary_way(root, monkeypatch):
    transform = PIPELINES["v1"]
    assert_as_torch(type("Mine", (datasets.ImageFolder,), {})(root / "train", transform), 4, fused=False)
    assert_as_torch(folder(root, transform, loader=lambda path: photo(50, 50)), 4, fused=False)
    assert_as_torch(folder(root, lambda image: transform(image)), 4, fused=False)
    with monkeypatch.context() as patch:
        patch.setattr(datasets.folder, "pil_loader", wraps(datasets.folder.pil_loader)(lambda path: photo(50, 50)))
        assert_as_torch(folder(root, transform), 4, fused=False)
    monkeypatch.setattr(datasets.DatasetFolder, "__getitem__", lambda self, index: index)
    assert_as_torch(folder(root, transform), 4, fused=False)


def test_a_difference_is_noticed(root, monkeypatch):
    monkeypatch.setattr(draws, "below", lambda limit: 0)
    ours, theirs = (kind(folder(root, PIPELINES["v1"]), 4) for kind in (DataLoader, stock.DataLoader))
    batches, warned, *generators = outcome(lambda: list(ours))
    assert (batches, set(), *generators) == outcome(lambda: list(theirs)) and "shortcuts=False" in warned.pop()


def test_the_users_own_steps_run_once_for_each_sample(root):
    calls = []
    steps = [v1.Resize((9, 9)), lambda image: calls.append("step") or image, v1.ToTensor()]
    loader = DataLoader(folder(root, v1.Compose(steps), target_transform=lambda target: calls.append("target") or 0), 4)
    assert len(list(loader)) == 4 and calls == ["step", "target"] * 14 and loader.stats().shortcut


@pytest.mark.parametrize("workers", [0, 1])
def test_progressive_resizing(root, workers):
    def run(kind):
        dataset = folder(root, v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor(), v1.Normalize(MEAN, STD)]))
        changes = [
            lambda: setattr(dataset.transform.transforms[0], "size", (24, 24)),
            lambda: setattr(dataset, "transform", PIPELINES["v1"]),
            lambda: setattr(dataset, "samples", dataset.samples[::-1]),
        ]
        loader, seen = kind(dataset, 7, num_workers=workers), []
        for change in changes:
            for batch in loader:
                seen.append(batch), change()
        return seen

    assert outcome(lambda: run(DataLoader)) == outcome(lambda: run(stock.DataLoader))


@pytest.mark.parametrize("bad", [0, 5])
@pytest.mark.parametrize("subset", [False, True])
def test_a_file_that_is_cut_below_the_crop_raises_and_can_be_skipped(root, tmp_path, bad, subset):
    dataset = folder(root, v1.Compose([v1.RandomCrop(8, pad_if_needed=True), v1.ToTensor()]))
    (tmp_path / "cut.jpg").write_bytes(encoded(photo(64, 2000))[:-40])
    dataset.samples[bad] = os.fspath(tmp_path / "cut.jpg"), 0
    dataset = stock.Subset(dataset, range(14)) if subset else dataset
    with pytest.raises(OSError, match="truncated") as caught:
        list(DataLoader(dataset, 4, num_workers=1))
    assert subset or f"sample {bad} " in full_text(caught.value)
    fast, plain = (DataLoader(dataset, 4, max_skips=1, shortcuts=shortcuts) for shortcuts in (True, False))
    assert outcome(lambda: list(fast)) == outcome(lambda: list(plain))
    assert fast.stats().samples == 13 and fast.stats().shortcut


@pytest.mark.parametrize("side", [224, 301])
def test_batches_that_are_written_past_the_cache(root, side):
    steps = [v1.RandomResizedCrop(side), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    assert_as_torch(folder(root, v1.Compose(steps)), 14, num_workers=1)


def test_runs_that_depend_on_a_step_between_them_are_fused(root):
    assert_as_torch(
        folder(
            root, v1.Compose([v1.Resize(32), lambda image: image.resize((40, 40)), v1.RandomCrop(36), v1.ToTensor()])
        ),
        4,
    )
    steps = [v1.Resize(20), v1.Grayscale(3), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    assert_as_torch(datasets.MNIST(root, transform=v1.Compose(steps)), 4)


@pytest.mark.slow
def test_samples_that_wait_for_their_batch_hold_no_decoded_file(run, tmp_path):
    (tmp_path / "class").mkdir()
    (tmp_path / "class/large.jpg").write_bytes(encoded(photo(60, 40).resize((3000, 2000)), progressive=True))
    run(f"""
        import torch, torchvision.transforms as T
        from support import kilobytes
        from torchvision.datasets import ImageFolder
        from loaderpool.torch import DataLoader
        whole = ImageFolder({str(tmp_path)!r}, T.Compose([T.CenterCrop(64), T.ToTensor()]))
        before, loader = kilobytes("VmHWM"), DataLoader(torch.utils.data.Subset(whole, [0] * 32), 32)
        assert len(list(loader)) == 1 and loader.stats().shortcut and kilobytes("VmHWM") - before < 200_000
    """)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kept", ["Tensor", "TVTensor"])
def test_a_batch_of_v2s_images_has_the_class_that_the_program_asks_for(root, workers, kept):
    subclass = type("Mine", (datasets.ImageFolder,), {})(root / "train", PIPELINES["v2"])
    with tv_tensors.set_return_type(kept):
        assert_as_torch(folder(root, PIPELINES["v2"]), 4, num_workers=workers)
        assert_as_torch(subclass, 4, num_workers=workers, fused=bool(workers))
