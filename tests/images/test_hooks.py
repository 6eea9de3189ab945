"""Datasets of the user's own, whose transforms are fused in workers, against torch's loader."""

import contextlib
import copy
import io
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import torch.utils.data as stock
import torchvision.transforms as v1
from imaging import MEAN, STD, damaged_file, described, encoded, opened, outcome, photo, random_file, random_pipeline
from PIL import Image, ImageFile, ImageOps
from support import Made
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.models import ResNet18_Weights, ViT_B_16_Weights
from torchvision.transforms import v2

from loaderpool import Loader
from loaderpool.torch import DataLoader, fuse
from loaderpool.torch._images import draws, late

pytestmark = pytest.mark.fork  # the datasets are closures

FILES = [encoded(photo(90 + number, 70, number)) for number in range(12)]
ALL, SOME = "torchvision's steps are fused", "some of torchvision's steps are fused"
FLOATS = v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)
TRAINING = v1.Compose([v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)])


def stats_if_as_torch(dataset, batch_size=4, **options):
    ours, theirs = (kind(dataset, batch_size, num_workers=1, **options) for kind in (DataLoader, stock.DataLoader))
    results = [outcome(lambda each=each: list(each)) for each in (ours, theirs)]
    assert results[0] == results[1] and type(results[0][0]) is list
    return ours.stats()


def through(transform, read=opened):
    return Made(len(FILES), lambda index: transform(read(FILES[index])))


def decoded(file):
    return decode_image(torch.frombuffer(bytearray(file), dtype=torch.uint8))


ON_TENSORS = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), *FLOATS])
GREY = v1.Compose([v1.Resize((20, 20)), v1.ToTensor()])
SPELLINGS = {
    "convert": through(TRAINING),
    "not converted": through(TRAINING, lambda file: Image.open(io.BytesIO(file))),
    "upright": through(TRAINING, lambda file: ImageOps.exif_transpose(Image.open(io.BytesIO(file)))),
    "two views": through(lambda image: [TRAINING(image), TRAINING(image)]),
    "a subclass": through(type("Mine", (v1.Compose,), {})(TRAINING.transforms)),
    "made each time": through(lambda image: v2.Compose([v2.RandomResizedCrop(9), v2.ToImage()])(image)),
    "weights": through(ResNet18_Weights.DEFAULT.transforms(crop_size=20, resize_size=24)),
    "bicubic weights": through(ViT_B_16_Weights.IMAGENET1K_SWAG_E2E_V1.transforms(crop_size=20, resize_size=20)),
    "ToImage first": through(ON_TENSORS),
    "decode_image": through(ON_TENSORS, decoded),
    "with a label": through(lambda image: ON_TENSORS(image, 3), decoded),
    "with other labels": through(lambda image: ON_TENSORS(image, np.int64(3), torch.tensor([1, 2], dtype=torch.uint8))),
    "grey, from an array": through(GREY, lambda file: Image.fromarray(np.array(opened(file).convert("L")))),
    "grey, upside down": through(GREY, lambda file: Image.frombuffer("L", (9, 11), file, "raw", "L", 12, -1)),
    "fuse": through(fuse(v1.RandomApply([TRAINING], 1))),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_usual_spellings_are_fused(name):
    stats = stats_if_as_torch(SPELLINGS[name])
    assert (stats.shortcut, stats.shortcut_hint) == (ALL, None)


def test_a_hugging_face_table_and_a_stream_are_fused():
    table = datasets.Dataset.from_dict({"image": FILES}).cast_column("image", datasets.Image())
    table.set_transform(lambda rows: {"x": [TRAINING(image.convert("RGB")) for image in rows["image"]]})
    stream = type("Stream", (stock.IterableDataset,), {"__iter__": lambda _: map(TRAINING, map(opened, FILES))})()
    assert stats_if_as_torch(table).shortcut == stats_if_as_torch(stream).shortcut == ALL


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("threads", [1, 3])
def test_what_a_seed_gives_is_the_same(kind, threads):
    dataset = through(TRAINING if threads == 1 else v1.Compose([v1.Resize((9, 9)), v1.ToTensor()]))
    fast = kind(dataset, 2, True, seed=1, num_workers=2, threads_per_worker=threads)
    assert described(list(fast)) == described(list(kind(dataset, 2, True, seed=1))) and fast.stats().shortcut == ALL


@pytest.mark.parametrize(
    ("steps", "name", "hint"),
    [
        ([v1.Resize((9, 9)), v1.GaussianBlur(3), v1.ToTensor()], SOME, "GaussianBlur runs as it is"),
        ([v1.RandomRotation(9), v1.CenterCrop(9), v1.ToTensor()], SOME, "put it after the cropping"),
        ([v1.ToTensor(), v1.Resize((9, 9))], SOME, "Put it before the step that makes a tensor"),
        ([lambda image: torch.zeros(1)], None, "<lambda> runs as it is"),
    ],
)
def test_the_stats_name_the_step_that_is_left(steps, name, hint):
    stats = stats_if_as_torch(through(v1.Compose(steps)))
    assert stats.shortcut == name and hint in stats.shortcut_hint and stats.shortcut_hint in str(stats)


def test_the_stats_tell_of_images_that_cannot_be_fused():
    stats = stats_if_as_torch(
        through(v1.Compose([v1.Resize((9, 9)), v1.ToTensor()]), lambda file: opened(file).convert("RGBA"))
    )
    assert stats.shortcut is None and "gets RGBA images" in stats.shortcut_hint


def test_nothing_is_patched_in_the_training_process_or_without_shortcuts():
    def members(_=None):
        kinds = v1.Compose, v2.Compose, Image.Image, ImageFile.ImageFile
        return [id(member) for kind in kinds for member in vars(kind).values()]

    dataset, before = through(TRAINING), members()
    dataset.transform = TRAINING
    steps = [dict(vars(step)) for step in TRAINING.transforms]
    assert list(DataLoader(dataset, 4, num_workers=1)) and list(inline := DataLoader(dataset, 4))
    assert members() == before and steps == [vars(step) for step in TRAINING.transforms]
    assert "num_workers" in inline.stats().shortcut_hint and inline.stats().shortcut is None
    assert list(DataLoader(dataset, 4, num_workers=1, collate_fn=members, shortcuts=False))[-1] == before


def test_a_difference_is_noticed_before_it_is_used(monkeypatch):
    monkeypatch.setattr(draws, "below", lambda limit: 0)
    ours, theirs = (kind(through(TRAINING), 4, num_workers=1) for kind in (DataLoader, stock.DataLoader))
    batches, warned, *generators = outcome(lambda: list(ours))
    assert (batches, set(), *generators) == outcome(lambda: list(theirs)) and "shortcuts=False" in warned.pop()
    assert ours.stats().shortcut is None


@pytest.mark.parametrize("kit", [v1, v2])
def test_a_compose_that_the_program_has_patched_or_replaced_is_called(kit, monkeypatch):
    dataset, name = through(kit.Compose(TRAINING.transforms)), "__call__" if kit is v1 else "forward"
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[kit.Compose.__module__], "Compose", type("Compose", (kit.Compose,), {}))
        stats_if_as_torch(dataset)
    original = getattr(kit.Compose, name)
    monkeypatch.setattr(kit.Compose, name, lambda *given: original(*given) * 2)
    assert stats_if_as_torch(dataset).shortcut is None


def test_a_step_may_change_a_later_one():
    def pick(image):
        resize.size = random.randint(5, 20), 9
        return image

    resize = v1.Resize((20, 20))
    stats_if_as_torch(through(v1.Compose([pick, resize, v1.ToTensor()])), None)


def test_the_draws_of_a_thread_of_the_users_are_left_alone():
    class Ahead(stock.IterableDataset):
        def __iter__(self):
            with ThreadPoolExecutor(1) as thread:
                yield from thread.map(TRAINING, map(opened, FILES * 20))

    assert "a thread of your own" in stats_if_as_torch(Ahead()).shortcut_hint


@pytest.mark.filterwarnings("ignore")
def test_a_worker_can_script_the_weights_transform():
    preset = ResNet18_Weights.DEFAULT.transforms(crop_size=20, resize_size=24)
    stats_if_as_torch(through(lambda tensor: torch.jit.script(preset)(tensor), decoded))


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda image: ON_TENSORS(image, tv_tensors.Mask(torch.zeros(image.height, image.width))), "a mask or boxes"),
        (
            lambda image: v1.Compose([v1.Lambda(lambda each: each), GREY.transforms[0], v1.ToTensor()])(image),
            "Make it once",
        ),
    ],
)
def test_the_stats_tell_of_a_call_that_is_left(call, hint):
    assert hint in stats_if_as_torch(through(call)).shortcut_hint


def test_changes_patches_and_steps_with_a_state_are_followed():
    calls = []
    transform = v1.Compose([v1.RandomResizedCrop(8), lambda image: calls.append(1) or image, v1.ToTensor()])

    def make(index):
        transform.transforms[0].size = 8 + index // 3, 8
        if index == 6:
            transform.transforms.insert(1, v1.RandomVerticalFlip(1))
        if index == 9:
            v1.functional.vflip = v1.functional.hflip
        return transform(opened(FILES[index])), len(calls)

    assert stats_if_as_torch(Made(len(FILES), make), None).shortcut == SOME


@pytest.mark.parametrize("first", range(0, 900, 300))
@pytest.mark.sweep(3)
def test_random_programs_give_torchs_results_errors_and_draws(first):
    def make(seed):
        rng = random.Random(seed + first)
        transform, convert = random_pipeline(rng), rng.choice([True, True, False])
        files = [damaged_file(rng) if rng.random() < 0.3 else random_file(rng) for _ in range(4)]
        read = opened if convert else lambda file: Image.open(io.BytesIO(file))
        hooks = sys.modules["loaderpool.torch._images.hooks"]._active
        if hooks is not None:  # or it would give up on so many transforms
            hooks.close(), hooks.__init__(), hooks.start_batch(True)
        return hash(repr([outcome(lambda file=file: transform(read(file)), seed) for file in files]))

    stats_if_as_torch(Made(300, make), 300)


def closing(image):
    copy = image.copy()
    image.close()
    return copy


def drawn_on(image):
    other = image.copy()
    image.load()[3, 4] = 1, 2, 3
    other.paste(9, (0, 0, 20, 20))
    return image


USES = [
    lambda image: image,
    lambda image: image.convert("RGB"),
    lambda image: image.convert("L"),
    lambda image: image.draft("RGB", (20, 20)) and image,
    lambda image: (image.load() and image.thumbnail((30, 30))) or image,
    lambda image: pickle.loads(pickle.dumps(image.convert("RGB"))),
    lambda image: copy.copy(image.convert("RGB")),
    lambda image: Image.fromarray(np.asarray(image.convert("RGB"))[::-1]),
    lambda image: (rgb := image.convert("RGB")).putalpha(9) or rgb,
    lambda image: (rgb := image.convert("RGB")).close() or rgb,
    lambda image: opened(encoded(image.convert("RGB"))),
    closing,
    drawn_on,
]


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_is_decoded_late_behaves_as_one_that_was_decoded_at_once(tmp_path):
    """Each step's result or error counts, so an error that has moved shows."""
    crop = v1.Compose([v1.RandomResizedCrop(16, (0.02, 0.2)), v1.ToTensor()])

    def make(seed):
        rng, seen, tally = random.Random(seed), [], late._tally
        (path := tmp_path / "file").write_bytes(damaged_file(rng) if seed > 4 and seed % 2 else rng.choice(FILES))
        ImageFile.LOAD_TRUNCATED_IMAGES = rng.random() < 0.2
        if tally is not None:
            tally.whole = 0
        with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
            with Image.open(path) as image:
                seen.append("opened")
                used = rng.choice(USES)(image)
                seen.append("used")
            seen += [
                outcome(action, seed)
                for action in (lambda: crop(used), lambda: crop(used), lambda: used, lambda: image)
            ]
        return hash(repr(seen)), tally.put_off if tally else 0

    with mock.patch.object(Image, "MAX_IMAGE_PIXELS", 200_000):  # the damage may be in the size
        ours, theirs = (
            next(iter(kind(Made(900, make), 900, num_workers=1))) for kind in (DataLoader, stock.DataLoader)
        )
    assert (ours[0] != theirs[0]).nonzero().tolist() == [] and ours[1][-1] > 300


def test_files_stop_being_put_off_if_they_are_needed_whole():
    def make(index):
        image = opened(FILES[index % 12])
        return TRAINING(image.rotate(9)), late._tally.put_off if late._tally else 0

    assert 0 < next(iter(DataLoader(Made(40, make), 40, num_workers=1)))[1][-1] < 10


@pytest.mark.parametrize("side", [7, 224, 301])
def test_samples_whose_channels_come_last_are_stacked_past_the_cache(side):
    stats_if_as_torch(through(v2.Compose([v2.RandomResizedCrop(side), v2.ToImage(), *FLOATS])), 12)
