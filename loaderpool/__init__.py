"""A worker pool for training loops. The torch loader is `loaderpool.torch.DataLoader`."""

import sys

__version__ = "0.3.0"
__all__ = [
    "Arrays",
    "Feed",
    "Loader",
    "Mix",
    "Pack",
    "SharedList",
    "Stats",
    "WorkerDiedError",
    "WorkerTimeoutError",
    "default_collate",
    "get_worker_info",
    "rng",
]

if sys.platform == "linux":
    from loaderpool._batch import Arrays, SharedList, default_collate
    from loaderpool._datasets import Mix, Pack
    from loaderpool._errors import WorkerDiedError, WorkerTimeoutError
    from loaderpool._loader import Loader
    from loaderpool._order import Feed
    from loaderpool._pipeline import Stats
    from loaderpool._protocol import get_worker_info
    from loaderpool._random import rng
else:
    from loaderpool import _fallback

    globals().update(_fallback.stand_ins(__name__, __all__))

del sys
