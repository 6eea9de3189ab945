"""ImageNet's training job beside loaders that are made for it. They give other pixels, and run only if installed."""

import importlib.util
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import photographs
from bench.speed import settle

BATCH, WORKERS = 32, 2
Epoch = Callable[[], Iterable[Any]]


def _on_image_folder(kind: Any, folder: Path) -> Epoch:
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(folder, photographs.pipeline("v1"))
    return kind(dataset, BATCH, True, num_workers=WORKERS, persistent_workers=True).__iter__


def turboloader(folder: Path, paths: list[Path]) -> Epoch:
    import turboloader

    with tarfile.open(folder / "all.tar", "w") as archive:
        for path in paths:
            archive.add(path, path.name)
    options = {"image_size": 224, "output_format": "pytorch", "shuffle": True, "train_aug": True}
    loader = turboloader.DataLoader(
        str(folder / "all.tar"), BATCH, WORKERS, transform=turboloader.ImageNetNormalize(), **options
    )
    return loader.__iter__


def dali(folder: Path, paths: list[Path]) -> Epoch:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def training() -> Any:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        images = fn.resize(fn.decoders.image_random_crop(files, device="cpu"), size=(224, 224))
        mean, std = ([255 * value for value in values] for values in (photographs.MEAN, photographs.STD))
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip()), labels

    pipeline = training()

    def epoch() -> Iterable[Any]:
        return (pipeline.run() for _ in range(len(paths) // BATCH))

    # It goes on prefetching between turns, so those batches are taken before the clock starts.
    epoch.run_up = lambda: [pipeline.run() for _ in range(3)]
    return epoch


def huffman(folder: Path, paths: list[Path]) -> Epoch:
    """libjpeg-turbo skips to each file's last pixel, which takes nothing but its Huffman decoding."""
    from PIL import Image

    from loaderpool.torch._images.pillow import jpeg_library

    def size_of(path: Path) -> tuple[int, int]:
        with Image.open(path) as image:
            return image.size

    files, threads = [(path.read_bytes(), size_of(path)) for path in paths], ThreadPoolExecutor(WORKERS)

    def decode(start: int) -> None:
        for data, size in files[start : start + BATCH]:
            assert jpeg_library().decode(data, size, 0, size[1] - 1, 1, 1)

    return lambda: threads.map(decode, range(0, len(files), BATCH))


def measure(rounds: int) -> dict[str, float]:
    """Seconds a batch."""
    import torch

    from loaderpool.torch import DataLoader

    def seconds(epoch: Epoch) -> float:
        settle()
        getattr(epoch, "run_up", list)()
        started = time.perf_counter()
        if (count := sum(1 for _ in epoch())) != photographs.FILES // BATCH:
            raise SystemExit(f"an epoch had {count} batches")
        return (time.perf_counter() - started) / count

    with tempfile.TemporaryDirectory() as name:
        paths = photographs.write_files(folder := Path(name))
        epochs = {
            "loaderpool": _on_image_folder(DataLoader, folder),
            "torch": _on_image_folder(torch.utils.data.DataLoader, folder),
        }
        for epoch in epochs.values():  # they fork before the others start threads
            seconds(epoch)
        for title, module, make in ("TurboLoader", "turboloader", turboloader), ("DALI, CPU", "nvidia.dali", dali):
            if importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module):
                epochs[title] = make(folder, paths)
        epochs["Huffman decoding alone"] = huffman(folder, paths)
        turns = [{title: seconds(epoch) for title, epoch in epochs.items()} for _ in range(rounds + 1)][1:]
    return {title: statistics.median(turn[title] for turn in turns) for title in epochs}
