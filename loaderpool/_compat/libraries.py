"""The classes of optional libraries that loaderpool treats in a way of their own. A test checks that all exist."""

import sys
from enum import Enum
from typing import Any


class Known(Enum):
    """None of these libraries is ever imported here: a program that has an instance has done that."""

    STREAM = "datasets.iterable_dataset:IterableDataset"
    STREAM_PART = "datasets.iterable_dataset:_BaseExamplesIterable"
    SHUFFLE_BUFFER = "datasets.iterable_dataset:BufferShuffledExamplesIterable"
    ACCELERATOR = "accelerate.accelerator:Accelerator"
    BATCH_SHARD = "accelerate.data_loader:BatchSamplerShard"
    STREAM_SHARD = "accelerate.data_loader:IterableDatasetShard"
    WRAPPER = "accelerate.data_loader:DataLoaderAdapter"
    SHARDING_WRAPPER = "accelerate.data_loader:DataLoaderShard"
    DISPATCHER = "accelerate.data_loader:DataLoaderDispatcher"
    FIT_LOOP = "lightning.pytorch.loops.fit_loop:_FitLoop"
    STANDALONE_FIT_LOOP = "pytorch_lightning.loops.fit_loop:_FitLoop"
    TRAINER = "lightning.pytorch.trainer.trainer:Trainer"
    STANDALONE_TRAINER = "pytorch_lightning.trainer.trainer:Trainer"
    FABRIC_LOADER = "lightning.fabric.wrappers:_FabricDataLoader"
    STANDALONE_FABRIC_LOADER = "lightning_fabric.wrappers:_FabricDataLoader"
    DATASET = "torch.utils.data.dataset:Dataset"
    IMAGE = "PIL.Image:Image"
    PANDAS = "pandas.core.generic:NDFrame"
    ARROW = "pyarrow.lib:_PandasConvertible"
    ARROW_BUFFER = "pyarrow.lib:Buffer"
    DEBUGGER_QUIT = "bdb:BdbQuit"

    def __init__(self, path: str) -> None:
        self.module, self.class_name = path.split(":")

    def find(self) -> Any:
        """The class, or None."""
        return getattr(sys.modules.get(self.module), self.class_name, None)

    def includes(self, value: Any) -> bool:
        return (kind := self.find()) is not None and issubclass(type(value), kind)


# Their transforms keep their latest draws in attributes.
KEEP_DRAWS = frozenset({"albumentations", "monai"})

# Flags that programs set once, for a whole process.
FLAGS = ("PIL.Image", "MAX_IMAGE_PIXELS"), ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def blocks_of_frame(frame: Any) -> list[tuple[Any, Any]]:
    """The arrays of a pandas DataFrame or Series, each with the positions of the columns that are its rows."""
    return [(block.values, block.mgr_locs if frame.ndim == 2 else [0]) for block in frame._mgr.blocks]


def parts_of_frame(frame: Any) -> dict[str, Any]:
    """What holds the values of a pandas DataFrame or Series. Its public ways make copies, and fill caches."""
    manager = frame._mgr
    parts: dict[str, Any] = {f"axes[{number}]": (id(axis), axis._id) for number, axis in enumerate(manager.axes)}
    for number, block in enumerate(manager.blocks):
        parts[f"blocks[{number}]"] = getattr(block.values, "_ndarray", block.values)
    return parts
