"""`RayCluster`: the options of the actors that a loader's workers run in."""

from typing import Any

import numpy as np

from loaderpool._errors import show
from loaderpool._pools import Cluster, Pool

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("loaderpool.ray needs Ray: install loaderpool with its extra, [ray].") from error

from ._pool import RayPool
from ._shell import make_shell

_SHELL = ray.remote(make_shell())
_NO_RESTARTS = "the loader's own max_restarts replaces a worker, and makes its batches again"
_REFUSED = {
    "max_restarts": _NO_RESTARTS,
    "max_task_retries": _NO_RESTARTS,
    **dict.fromkeys(["name", "get_if_exists"], "every worker is an actor of its own"),
    "lifetime": "workers end with their loader",
    **dict.fromkeys(
        ["max_concurrency", "max_pending_calls"], "see the loader's threads_per_worker and prefetch_factor"
    ),
}


class RayCluster(Cluster):
    """Says that a loader's workers are Ray actors: `DataLoader(..., num_workers=64, cluster=RayCluster())`.

    The batches are the same as those of local workers. The loader uses the program's connection, so call `ray.init`
    before you iterate.

    Args:
        **actor_options: Ray's options for each worker's actor, such as `num_cpus` (1 unless given), `memory`,
            `resources`, `scheduling_strategy` or `runtime_env`.
    """

    __module__ = "loaderpool.ray"

    def __init__(self, **actor_options: Any) -> None:
        for name in actor_options.keys() & _REFUSED.keys():
            raise ValueError(f"RayCluster doesn't take {name}: {_REFUSED[name]}")
        # Ray's default reserves nothing for a running actor, so all would crowd onto one node.
        self._options = {"num_cpus": 1} | {name: _plain(value) for name, value in actor_options.items()}
        _SHELL.options(**self._options)  # Ray's own check

    def _make_pool(self) -> Pool:
        if not ray.is_initialized():  # any call of Ray's would start a cluster on this machine
            raise RuntimeError("This loader has a RayCluster, but Ray isn't connected. Call ray.init() first.")
        return RayPool(_SHELL, self._options)

    def __repr__(self) -> str:
        return f"RayCluster({', '.join(f'{name}={show(value)}' for name, value in self._options.items())})"


def _plain(value: Any) -> Any:
    """Ray refuses NumPy's numbers."""
    if type(value) is dict:
        return {key: _plain(part) for key, part in value.items()}
    return value.item() if isinstance(value, np.generic) else value
