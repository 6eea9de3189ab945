"""A failing sample of one of torchvision's datasets is reported with its file."""

import os
import types

import pytest
import torch.utils.data as stock
from imaging import photo
from support import At, full_text, kill_self
from torchvision import datasets, transforms

from loaderpool import WorkerDiedError
from loaderpool.torch import DataLoader, _sample_files

STEPS = transforms.Compose([transforms.Resize(16), transforms.ToTensor()])


@pytest.fixture
def damaged(tmp_path):
    (tmp_path / "cats").mkdir()
    for name in "abcd":
        photo(64, 64).save(tmp_path / f"cats/{name}.jpg")
    os.truncate(tmp_path / "cats/b.jpg", 900)
    return tmp_path / "cats/b.jpg"


class Backwards(datasets.ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(3 - index)


class Rewritten(datasets.ImageFolder):
    def __getitem__(self, index):
        return self.transform(self.loader(self.samples[3 - index][0]))


KINDS = {
    "fused": lambda root: datasets.ImageFolder(root, STEPS),
    "split": lambda root: stock.Subset(stock.ConcatDataset([datasets.ImageFolder(root, STEPS)] * 2), [7, 6, 5, 0]),
    "stack": lambda root: stock.StackDataset(datasets.ImageFolder(root, STEPS), range(4)),
    "subclass": lambda root: Backwards(root, STEPS),
    "rewritten": lambda root: Rewritten(root, STEPS),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_an_error_and_a_skip_name_the_file(kind, workers, damaged, caplog):
    dataset = KINDS[kind](damaged.parents[1])
    with pytest.raises(OSError, match="truncated") as caught:
        list(DataLoader(dataset, 4, num_workers=workers))
    assert f"file is {damaged}" in full_text(caught.value)
    assert len(list(DataLoader(dataset, 4, num_workers=workers, max_skips=1))) == 1 and str(damaged) in caplog.text


@pytest.mark.parametrize(("kind", "named"), [(datasets.ImageFolder, True), (Backwards, False)])
def test_a_crash_names_it_unless_a_subclass_may_mean_another(kind, named, damaged):
    dataset = kind(damaged.parents[1], loader=At(str(damaged), kill_self, make=len))
    with pytest.raises(WorkerDiedError) as caught:
        list(DataLoader(dataset, 4, num_workers=1))
    assert (str(damaged) in full_text(caught.value), ".jpg" in full_text(caught.value)) == (named, named)


def test_each_known_class_names_the_file_that_it_opens():
    """Each gets the attributes that it reads, and nothing is there to open."""
    path, pair = "/none/x.jpg", [("/none/x.jpg", 0)]
    coco = types.SimpleNamespace(imgs={path: {"file_name": "x"}}, loadImgs=lambda _: [{"file_name": "x"}])
    opens = lambda _: os.stat(path)  # noqa: E731
    clips = types.SimpleNamespace(video_paths=[path], get_clip_location=lambda _: (0, 0), get_clip=opens)
    attributes = dict.fromkeys(["_image_files", "images", "_images", "ids", "data", "filename", "photos"], (path,))
    attributes |= dict.fromkeys(["_samples", "samples", "imgs", "_flat_character_images"], pair)
    attributes |= dict.fromkeys(["categories", "all_categories", "_characters"], ("c",))
    attributes |= dict.fromkeys(["root", "base_folder", "target_folder"], "/none")
    attributes |= dict.fromkeys(["loader", "_loader"], open)
    attributes |= {"y": [0], "_labels": [0], "coco": coco, "video_clips": clips, "img_info": [{"img_path": path}]}
    for name in _sample_files._FINDERS:
        vars(dataset := object.__new__(getattr(datasets, name))).update(attributes)
        dataset.index = [(0, "x")] if name == "INaturalist" else [7]
        with pytest.raises(FileNotFoundError) as caught:
            list(DataLoader(stock.Subset(dataset, [0])))
        assert f"file is {caught.value.filename}" in full_text(caught.value), name
