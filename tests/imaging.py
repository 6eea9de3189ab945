"""Image files and pipelines for the tests, and what must be the same about two results."""

import io
import random
import warnings
from unittest import mock

import numpy as np
import torch
import torchvision.transforms as v1
from PIL import Image, ImageFile
from timm.data import transforms as timm
from torchvision.transforms import InterpolationMode, v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def photo(width, height, seed=0):
    """Sharp colour edges, so that any difference in upsampling shows."""
    blocks = np.random.default_rng(seed).integers(256, size=(height // 3 + 1, width // 3 + 1, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def encoded(image, format="JPEG", **options):
    with mock.patch.object(ImageFile, "MAXBLOCK", 1 << 20):  # noise outgrows Pillow's guess of the size
        image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def resampled_otherwise(rng, sampling):
    """4:4:0 and 4:1:1, which Pillow can't write: the same blocks under another frame header."""
    across, down, old = (1, 2, 1) if sampling == 0x12 else (4, 1, 2)
    columns, rows = rng.randint(1, 6), rng.randint(1, 6)
    file = bytearray(encoded(photo(16 * columns, 8 * old * rows), subsampling=old))
    at = file.index(b"\xff\xc0\x00\x11") + 5
    size = 8 * down * rows - rng.randrange(8), 8 * across * columns - rng.randrange(8)
    file[at : at + 4], file[at + 6] = b"".join(side.to_bytes(2, "big") for side in size), sampling
    return bytes(file)


def random_size(rng):
    sides = [1, 2, 3, 8, 17, rng.randint(1, 40), rng.randint(20, 130), rng.randint(20, 130), rng.randint(60, 420)]
    return rng.choice(sides), rng.choice(sides)


def random_file(rng):
    image = photo(*random_size(rng), rng.randrange(99))
    exif = Image.Exif()
    exif[0x0112] = 6  # turned, which ImageFolder ignores
    jpeg = {
        "quality": rng.choice([30, 90, 100]),
        "subsampling": rng.randrange(3),
        "progressive": rng.random() < 0.2,
        **rng.choice([{}, {}, {"exif": exif}, {"restart_marker_blocks": 3}, {"optimize": True}]),
    }
    if rng.random() < 0.6:
        return encoded(image, **jpeg)
    return rng.choice(
        [
            lambda: encoded(image.convert("L"), **jpeg),
            lambda: encoded(image.convert("CMYK")),
            lambda: encoded(image, keep_rgb=True),
            lambda: resampled_otherwise(rng, 0x12),
            lambda: resampled_otherwise(rng, 0x41),
            lambda: encoded(image.convert(rng.choice(["P", "RGBA", "LA", "1", "L", "RGB"])), "PNG"),
            lambda: encoded(Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 9), "PNG"),
            lambda: encoded(image, rng.choice(["WEBP", "BMP", "GIF"])),
        ]
    )()


def damaged_file(rng):
    options = rng.choice([{}, {}, {"progressive": True}, {"restart_marker_blocks": 2}])
    file = bytearray(encoded(photo(90, 120, rng.randrange(999)), subsampling=rng.randrange(3), **options))
    at = rng.choice([rng.randrange(len(file)), rng.randrange(len(file)), rng.randrange(700), len(file) - 2])
    junk = rng.choice([rng.randbytes(1), rng.randbytes(9), bytes([255, rng.randrange(256)]), b"\xff\xd9", b""])
    file[at : rng.choice([at, at + len(junk), at + 50, len(file)])] = junk
    return bytes(file)


def random_geometry(rng, kit):
    side = rng.choice([1, 2, 7, 16, 33, 64])
    size = rng.choice([side, (side, rng.randint(1, 70)), [side]])
    mode = rng.choice([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC] * 4 + [InterpolationMode.NEAREST])
    padding = {
        "padding": rng.choice([None, 0, 4, (1, 3), [0, 1, 2, 9]]),
        "pad_if_needed": rng.random() < 0.7,
        "fill": rng.choice([0, 128, (1, 2, 3)]),
        "padding_mode": rng.choice(["constant", "constant", "edge", "reflect", "symmetric"]),
    }
    scale = rng.choice([(0.08, 1.0), (0.9, 1), (0.001, 0.01)])
    return rng.choice(
        [
            lambda: kit.RandomResizedCrop(size, scale, rng.choice([(3 / 4, 4 / 3), (1, 1), (0.1, 0.2)]), mode),
            lambda: kit.Resize(size, mode),
            lambda: kit.Resize(side, mode, max_size=side + 9),
            lambda: kit.CenterCrop(size),
            lambda: kit.RandomCrop(size, **padding),
            lambda: kit.RandomCrop(size, **padding),
            lambda: kit.Pad(padding["padding"] or 0, padding["fill"], padding["padding_mode"]),
            lambda: kit.CenterCrop((np.int64(side), np.int64(9))),
            lambda: kit.Resize((np.int64(side), 9)),
            lambda: kit.RandomHorizontalFlip(rng.choice([0.5, 0.3, 1])),
            lambda: kit.RandomVerticalFlip(),
            lambda: timm.RandomResizedCropAndInterpolation(
                side, scale, interpolation=rng.choice(["random", "bicubic"])
            ),
        ]
    )()


def random_tail(rng, kit):
    dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64])
    normalize = kit.Normalize(*rng.choice([(MEAN, STD), ([0.5], [0.25]), (torch.tensor(MEAN), torch.tensor(STD))]))
    return rng.choice(
        [
            [],
            [v1.ToTensor(), normalize],
            [timm.MaybeToTensor(), normalize, v1.RandomErasing()],
            [rng.choice([kit.PILToTensor, timm.MaybePILToTensor, v2.ToImage])()],
            [kit.PILToTensor(), kit.ConvertImageDtype(dtype), normalize],
            [v2.ToImage(), v2.ToDtype(dtype, scale=rng.random() < 0.8), v2.Normalize(MEAN, STD)],
            [v2.ToImage(), v2.ToDtype(dtype, scale=True), v2.ToPureTensor(), v2.RandomHorizontalFlip()],
        ]
    )


def random_tensor_pipeline(rng, lead):
    steps = [*lead, *[v2.ToDtype(torch.uint8, scale=True)] * rng.randrange(2)]
    steps += [random_geometry(rng, v2) for _ in range(rng.randint(0, 3))]
    if rng.random() < 0.2:
        steps.insert(
            rng.randint(len(lead), len(steps)), rng.choice([v2.ColorJitter(0.4), v2.Grayscale(), v2.ToImage()])
        )
    floats = [v2.ToDtype(rng.choice([torch.float32, torch.float32, torch.float16]), True), v2.Normalize(MEAN, STD)]
    return v2.Compose(
        steps + rng.choice([floats, floats[:1], [*floats, v2.ToPureTensor()], [v2.ToPureTensor()], [v2.Identity()]])
    )


def random_pipeline(rng):
    kit = rng.choice([v1, v2])
    steps = [random_geometry(rng, kit) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.2:
        steps.insert(rng.randint(0, len(steps)), rng.choice([kit.ColorJitter(0.4, hue=0.1), kit.Grayscale()]))
    if rng.random() < 0.2:
        steps.insert(rng.randint(0, len(steps)), kit.ColorJitter(*(rng.choice([0, 0.4, 0.4, 3]) for _ in range(3))))
    if rng.random() < 0.2:
        steps = [kit.Compose(steps)]
    if kit is v2 and rng.random() < 0.5:
        return random_tensor_pipeline(rng, rng.choice([[v2.ToImage()], [v2.PILToTensor()]]))
    return kit.Compose(steps + random_tail(rng, kit))


def described(value):
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, torch.Tensor):
        data = value.as_subclass(torch.Tensor).flatten().clone().view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), data
    if isinstance(value, dict):
        return {name: described(part) for name, part in value.items()}
    return [described(part) for part in value] if isinstance(value, list | tuple) else value


def outcome(action, seed=0):
    """The result or the error, the warnings, and the generators afterwards."""
    torch.default_generator.manual_seed(seed), random.seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = described(action())
        except Exception as error:
            # torch names whichever bad index one of its threads comes to first.
            result = type(error), type(error) is IndexError or str(error).partition(" at 0x")[0]
    return result, {str(each.message) for each in caught}, torch.get_rng_state().numpy().tobytes(), random.getstate()


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")
