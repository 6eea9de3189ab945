"""An ordinary torch training loop over JPEG files. Only the DataLoader import is ours.

Usage: python examples/torch_jpeg.py [FOLDER]
FOLDER has a subfolder of pictures for each class. Without it, the example draws circles and squares.
"""

import random
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from loaderpool.torch import DataLoader  # was: from torch.utils.data import DataLoader


def draw_pictures(folder: Path) -> None:
    rng = random.Random(0)
    for shape in "ellipse", "rectangle":
        (folder / shape).mkdir()
        for number in range(128):
            picture, (x, y), side = Image.new("RGB", (64, 64)), rng.sample(range(4, 20), 2), rng.randint(28, 40)
            getattr(ImageDraw.Draw(picture), shape)((x, y, x + side, y + side), tuple(rng.sample(range(128, 256), 3)))
            picture.save(folder / shape / f"{number}.jpg")


def train(folder: Path) -> None:
    torch.manual_seed(0)
    steps = [v2.RandomResizedCrop(32, scale=(0.8, 1)), v2.RandomHorizontalFlip(), v2.ToImage()]
    dataset = ImageFolder(folder, v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)]))
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, len(dataset.classes))
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(6):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.6f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            draw_pictures(Path(scratch))
            train(Path(scratch))
