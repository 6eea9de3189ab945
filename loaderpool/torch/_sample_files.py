"""Which file a sample of one of torchvision's datasets comes from. Pillow's errors often don't say."""

import os
import traceback
from collections.abc import Callable
from typing import Any

from ._locator import Locator

_PACKAGE = "torchvision.datasets."
_LOADERS = "pil_loader", "accimage_loader", "default_loader"  # each takes the path first

Find = Callable[[Any, Any], Any]
_ATTRIBUTES: dict[str, Find] = {
    "CLEVRClassification DTD FGVCAircraft Flowers102 Food101 SUN397": lambda d, i: d._image_files[i],
    "Cityscapes Kitti SBDataset VOCDetection VOCSegmentation": lambda d, i: d.images[i],
    "GTSRB Imagenette RenderedSST2 StanfordCars": lambda d, i: d._samples[i][0],
    "Caltech101": lambda d, i: f"{d.root}/101_ObjectCategories/{d.categories[d.y[i]]}/image_{d.index[i]:04}.jpg",
    "Caltech256": lambda d, i: (
        f"{d.root}/256_ObjectCategories/{d.categories[d.y[i]]}/{d.y[i] + 1:03}_{d.index[i]:04}.jpg"
    ),
    "CelebA": lambda d, i: os.path.join(d.root, d.base_folder, "img_align_celeba", d.filename[i]),
    "CocoDetection": lambda d, i: os.path.join(d.root, d.coco.imgs[d.ids[i]]["file_name"]),
    "DatasetFolder": lambda d, i: d.samples[i][0],
    "Flickr30k": lambda d, i: os.path.join(d.root, d.ids[i]),
    "Flickr8k": lambda d, i: d.ids[i],
    "HMDB51 Kinetics UCF101": lambda d, i: d.video_clips.video_paths[d.video_clips.get_clip_location(i)[0]],
    "INaturalist": lambda d, i: os.path.join(d.root, d.all_categories[d.index[i][0]], d.index[i][1]),
    "LFWPeople": lambda d, i: d.data[i],
    "Omniglot": lambda d, i: os.path.join(
        d.target_folder, d._characters[d._flat_character_images[i][1]], d._flat_character_images[i][0]
    ),
    "OxfordIIITPet": lambda d, i: d._images[i],
    "Places365": lambda d, i: d.imgs[i][0],
    "SBU": lambda d, i: os.path.join(d.root, "dataset", d.photos[i]),
    "WIDERFace": lambda d, i: d.img_info[i]["img_path"],
}
# By the class that defines `__getitem__`.
_FINDERS = {name: find for names, find in _ATTRIBUTES.items() for name in names.split()}


def _look_up(dataset: Any, index: Any, is_its_getitem: Callable[[Any], bool]) -> object:
    """Only if the `__getitem__` that got `index` is torchvision's: a subclass's may mean another file by it."""
    for kind in type(dataset).__mro__:
        if "__getitem__" in vars(kind) and is_its_getitem(vars(kind)["__getitem__"]):
            find = _FINDERS.get(kind.__name__) if kind.__module__.startswith(_PACKAGE) else None
            return find and find(dataset, index)
    return None


def file_of(dataset: Any, index: Any, error: BaseException) -> object:
    """The traceback tells it whatever wraps the dataset. A crash and a fused transform have no such frames."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
            code = frame.f_code
            arguments = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            if code.co_name in _LOADERS:
                return arguments[0]
            if code.co_name == "__getitem__":
                return _look_up(arguments[0], arguments[1], lambda method, code=code: method.__code__ is code)  # type: ignore[misc]
    return None if index is None else _look_up(*Locator().locate(dataset, index), lambda method: True)
