"""`fuse` against torchvision itself."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import timm.data
import torch
import torchvision.transforms as v1
from imaging import (
    MEAN,
    STD,
    damaged_file,
    described,
    encoded,
    opened,
    outcome,
    photo,
    random_file,
    random_pipeline,
    random_size,
    random_tensor_pipeline,
)
from PIL import Image, ImageFile
from torchvision import tv_tensors
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from loaderpool._native import pictures
from loaderpool.torch import fuse
from loaderpool.torch._images import draws, originals, pillow, tensor_runs
from loaderpool.torch._images.fused import Fused

FILE = encoded(photo(200, 150))


def training(kit=v1, size=48):
    tail = [v1.ToTensor()] if kit is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return kit.Compose([kit.RandomResizedCrop(size), kit.RandomHorizontalFlip(), *tail, kit.Normalize(MEAN, STD)])


def assert_alike(transform, fused, file=FILE, seed=0):
    assert outcome(lambda: fused(file), seed) == outcome(lambda: transform(opened(file)), seed), (seed, transform)


@pytest.fixture(params=["AVX2", "plain C"])
def code_path(request):
    pictures.use_vectors(request.param == "AVX2")
    yield
    pictures.use_vectors(True)


@pytest.mark.parametrize("first", range(0, 1200, 400))
@pytest.mark.sweep(3)
def test_random_pipelines_give_torchvisions_results_errors_and_draws(first, code_path):
    fusing = 0
    for seed in range(first, first + 400):
        rng = random.Random(seed)
        file, transform = random_file(rng), random_pipeline(rng)
        fused = Fused(transform)  # unchecked, so that it can't stand down
        assert_alike(transform, fused, file, seed)
        image = Image.open(io.BytesIO(file))
        assert outcome(lambda: fused(image), seed) == outcome(lambda: transform(image), seed), seed  # noqa: B023
        fusing += "[" in repr(fused)
    assert fusing > 350


@pytest.mark.parametrize("first", range(0, 1800, 600))
@pytest.mark.sweep(3)
def test_random_pipelines_on_tensors_give_torchvisions_results_and_layouts(first, code_path):
    served = 0
    for seed in range(first, first + 600):
        rng = random.Random(seed)
        tensor = v2.functional.pil_to_tensor(photo(*(random_size(rng) if seed % 8 else (600, 450)), seed))
        tensor = rng.choice([tensor] * 4 + [tensor.contiguous()] * 3 + [tensor[:1], tensor[:, :, ::2], tensor.float()])
        tensor = rng.choice([tensor, tv_tensors.Image(tensor)])
        fused = Fused(transform := random_tensor_pipeline(rng, [v2.ToImage()] * rng.randrange(2)))
        assert outcome(partial(fused, tensor), seed) == outcome(partial(transform, tensor), seed), seed
        served += any(run.served for run in fused._runs(on_tensors=True))
    assert served > 150


def test_weights_that_only_torch_can_round_are_left_to_it(monkeypatch):
    fused = fuse(transform := v2.Compose([v2.ToImage(), v2.RandomResizedCrop(9), v2.ToDtype(torch.float32)]))
    monkeypatch.setattr(tensor_runs, "_moved", mock.Mock(side_effect=pictures.Unsure))
    assert_alike(transform, fused)
    assert tensor_runs._moved.called


def test_any_crop_of_any_jpeg_is_pillows():
    library, decoded = pillow.jpeg_library(), 0
    for seed in range(600):
        rng = random.Random(seed)
        image = Image.open(io.BytesIO(file := random_file(rng)))
        for _ in range(5):
            width, height = (rng.randint(1, rng.choice([side, min(side, 4)])) for side in image.size)
            left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
            pixels = library.decode(file, image.size, left, top, width, height)
            assert (pixels is not None) == (image.format == "JPEG" and image.mode != "CMYK"), seed
            if pixels is not None:
                picture, decoded = pictures.Picture(pixels, *image.size, 3), decoded + 1
                picture.crop(left, top, width, height)
                expected = image.convert("RGB").crop((left, top, left + width, top + height))
                assert pillow.to_image(picture, {}).tobytes() == expected.tobytes(), seed
    assert decoded > 2000


@pytest.mark.parametrize("tolerant", [False, True])
def test_damaged_files_give_what_pillow_gives_wherever_the_damage_is(tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)  # the damage may be in the size
    transform = v1.Compose([v1.RandomResizedCrop(16, (0.02, 0.2)), v1.ToTensor()])
    fused, errors = fuse(transform), 0
    for seed in range(900):
        assert_alike(transform, fused, file := damaged_file(random.Random(seed)), seed)
        errors += outcome(lambda: opened(file))[0][0] != "RGB"
    assert errors > 30


def test_a_file_with_arithmetic_coding_is_left_to_pillow():
    """Pillow can't read a long one, and we would."""
    file = FILE.replace(b"\xff\xc0\x00\x11", b"\xff\xc9\x00\x11")
    assert pillow.jpeg_library().decode(file, (200, 150), 0, 0, 8, 8) is None


@pytest.mark.parametrize("limit", [29_999, 14_999])
def test_pillows_pixel_limit_holds(limit, monkeypatch):
    fused = fuse(transform := training())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert "decompression bomb" in str(outcome(lambda: fused(FILE))[:2])
    assert_alike(transform, fused)


def test_without_the_library_pillow_decodes(monkeypatch):
    absent = pictures.JpegLibrary(pictures.__file__.encode())
    assert not absent and not pictures.JpegLibrary(b"/nowhere")
    monkeypatch.setattr(pillow, "jpeg_library", lambda: absent)
    assert_alike(transform := training(), fused := fuse(transform))
    assert "[RandomResizedCrop + " in repr(fused)


def test_a_pillow_that_resizes_otherwise_does_so_itself(monkeypatch, request):
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *arguments: resize(*arguments).point(lambda value: value ^ 1))
    monkeypatch.setattr(originals.COMMON, "are_intact", lambda: True)  # as if that were its own
    pillow.resize_order.cache_clear()
    request.addfinalizer(pillow.resize_order.cache_clear)
    assert_alike(transform := training(), fused := fuse(transform))
    assert repr(fused) == "fuse(RandomResizedCrop, [RandomHorizontalFlip + ToTensor + Normalize])"


def test_a_torchvision_that_draws_otherwise_is_noticed(monkeypatch):
    monkeypatch.setattr(draws, "below", lambda limit: 0)
    with pytest.warns(UserWarning, match="runs as it is"):
        fused = fuse(transform := training())
    assert_alike(transform, fused)
    assert repr(fused) == "fuse(Compose)"


@pytest.mark.parametrize(
    "transform, shown",
    [
        (training(v2), "[RandomResizedCrop + RandomHorizontalFlip + ToImage + ToDtype + Normalize]"),
        (timm.data.create_transform(32), "[Resize + CenterCrop + MaybeToTensor + Normalize]"),
        (
            timm.data.create_transform(32, is_training=True),
            "[RandomResizedCropAndInterpolation + RandomHorizontalFlip + ColorJitter + MaybeToTensor + Normalize]",
        ),
        (v2.Compose([v2.ToImage(), v2.Resize(9)]), "[ToImage + Resize]"),
        (v1.Compose([v1.ToTensor(), v1.Resize(9)]), "[ToTensor], Resize"),  # on floats it gives other bits
        (ResNet18_Weights.DEFAULT.transforms(), "[ImageClassification]"),
        (v1.Resize(9), "[Resize]"),
        (type("Mine", (v1.Resize,), {})(9), "Mine"),
    ],
)
def test_its_repr_shows_what_is_fused(transform, shown):
    fused = fuse(transform)
    assert repr(fused) == f"fuse({shown})"
    assert_alike(transform, fused)


def test_it_takes_paths_and_can_be_copied(tmp_path):
    (path := tmp_path / "misnamed.png").write_bytes(FILE)
    fused = fuse(transform := training())
    for twin in pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused), fuse(fused):
        assert repr(twin) == repr(fused)
        for given in path, str(path), bytearray(FILE), io.BytesIO(FILE):
            assert outcome(lambda: twin(given)) == outcome(lambda: transform(opened(FILE)))  # noqa: B023
    with pytest.raises(FileNotFoundError):
        fused(tmp_path / "absent")
    with pytest.raises(TypeError, match="Compose"):
        fuse(transform.transforms)


def test_making_it_draws_nothing_and_runs_no_step_of_the_users():
    assert outcome(lambda: bool(fuse(v1.Compose([v1.RandomCrop(9), pytest.fail, v1.ToTensor()])))) == outcome(
        lambda: True
    )


def test_other_inputs_go_to_the_transform():
    fused, image, tensor = fuse(transform := training(v2)), opened(FILE), torch.ones(3, 9, 9, dtype=torch.uint8)
    for inputs in (image, 3), ((image, image),), (tensor,), (None,):
        assert outcome(lambda: fused(*inputs)) == outcome(lambda: transform(*inputs))  # noqa: B023


@pytest.mark.parametrize(
    "change",
    [
        lambda steps: setattr(steps[0], "size", (20, 30)),
        lambda steps: steps.insert(1, v1.Grayscale(3)),
        lambda steps: steps.__setitem__(0, v1.Resize(7)),
        lambda steps: steps[-1].mean.zero_(),
        lambda steps: steps[-1].std.__setitem__(0, 9),
        lambda steps: setattr(steps[-1], "mean", torch.ones(3)),
        lambda steps: setattr(steps[-1], "mean", torch.rand(3, 48, 48)),
        lambda steps: setattr(steps[1], "forward", lambda image: image.rotate(9)),
        lambda steps: steps[-1].register_forward_hook(lambda step, given, result: -result),
    ],
)
def test_a_later_change_is_followed(change):
    transform = training()
    transform.transforms[-1] = v1.Normalize(torch.tensor(MEAN), list(STD))
    fused = fuse(transform)
    before = outcome(lambda: fused(FILE))
    change(transform.transforms)
    assert_alike(transform, fused)
    assert outcome(lambda: fused(FILE)) != before


def test_torchs_defaults_are_followed():
    fused = fuse(transform := training())
    with torch.inference_mode():
        assert_alike(transform, fused)
    torch.set_default_dtype(torch.float64)
    try:
        assert_alike(transform, fused)
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_may_share_it():
    transform = v1.Compose([v1.Resize(64), v1.CenterCrop(50), v1.ToTensor()])
    files = [encoded(photo(100 + number, 90, number)) for number in range(64)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(fuse(transform), files))
    assert described(results) == described([transform(opened(file)) for file in files])


def test_its_attributes_are_the_transforms(monkeypatch):
    fused = fuse(transform := training())
    fused.transforms[0].size = 9, 9
    assert fused(FILE).shape == (3, 9, 9)
    fused.transforms = [v1.RandomResizedCrop(5), v1.ToTensor()]
    assert fused(FILE).shape == (3, 5, 5)
    monkeypatch.setattr(v1.RandomResizedCrop, "get_params", staticmethod(lambda *_: (0, 0, 7, 7)))
    assert_alike(transform, fused)


def test_a_large_image_is_read_in_strips():
    transform = v1.Compose([v1.CenterCrop((900, 1100)), v1.Resize(40)])
    for mode in "RGB", "L":
        image = photo(1200, 1000).convert(mode)
        assert described(fuse(transform)(image)) == described(transform(image))


class Unseekable(io.RawIOBase):
    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto


class FileLike:
    """Only what Pillow asks for. It has no class in common with a file."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.seek, self.tell = lambda size: file.read(size), file.seek, file.tell


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_an_open_file_is_read_as_pillow_reads_it(format, tmp_path):
    (path := tmp_path / "image").write_bytes(data := encoded(photo(200, 150), format))
    fused, expected = fuse(transform := training()), outcome(lambda: transform(opened(data)))
    with path.open("rb") as buffered, path.open("rb", buffering=0) as raw:
        for file in buffered, raw, io.BytesIO(data), FileLike(data):
            file.seek(7)
            assert outcome(partial(fused, file)) == outcome(partial(fused, file)) == expected, file
        assert not (buffered.closed or raw.closed)
    assert outcome(lambda: fused(Unseekable(data))) == expected
