"""A worker pool for training loops. The torch loader is `loaderpool.torch.DataLoader`."""

from loaderpool._collate import default_collate
from loaderpool._errors import WorkerDiedError, WorkerTimeoutError
from loaderpool._feed import Feed
from loaderpool._info import get_worker_info
from loaderpool._loader import Loader
from loaderpool._random import rng
from loaderpool._shared_list import SharedList
from loaderpool._stats import Stats

__all__ = [
    "Feed",
    "Loader",
    "SharedList",
    "Stats",
    "WorkerDiedError",
    "WorkerTimeoutError",
    "default_collate",
    "get_worker_info",
    "rng",
]
