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

    The loader uses the program's connection, so call `ray.init` before you iterate. `num_workers` has to be a number,
    `multiprocessing_context` has no effect, and `cluster` can't be assigned later.

    The batches are those of local workers, bit for bit, if the nodes have the same libraries and kind of CPU. That
    holds with every option, and a saved state resumes on either. A batch is ordinary writable memory, and a kept one
    holds nothing of Ray's.

    The dataset, `collate_fn` and `worker_init_fn` are pickled when the workers start, and sent once to each node. Its
    workers share their arrays, tensors and `SharedList`s, and each unpickles the rest. The trainer's node keeps one
    more copy in Ray's store, for replacing workers.

    - Classes and functions of the script or notebook are sent too, with their globals, but not a class that only the
      sampler's indices have. Those of other modules are imported on the node.
    - Paths are opened on the node, also by a Feed's source.
    - A memory map, or a tensor that maps a file, is sent whole. tensordict sends only the path of a
      `MemoryMappedTensor` that has one.
    - A tensor in shared memory is copied. Up to 1 MiB, your changes reach the workers at each epoch's start. Theirs
      never reach you.
    - Other shared memory and writable maps are copied when the workers start. Persistent workers don't see your
      changes, and you get a warning.
    - A lock, queue, `multiprocessing.Value` or open file is an error.

    Of the trainer's environment, workers get only the variables in which torchrun, MPI and SLURM number and count the
    ranks and nodes. Pass others in `runtime_env`. They share one `PYTHONHASHSEED`, yours or 0, and get the trainer's
    default dtype, `np.seterr` and Pillow's two flags. `torch.distributed.get_rank()` and `get_world_size()` give the
    trainer's values, for the default group only. Collectives raise.

    Ray takes up to half a minute to give up on a silent node. Actors that are lost together with their node count as
    one of `max_restarts`, and their batches are made again identically if there is a `seed`. A wait for room lasts
    `timeout`, and as long again for each restart. Actors end with their iterator, with `close()`, and with the trainer,
    however that ends. A running sample gets five seconds to finish. `ray.shutdown()` under a loader that has workers
    gives a `ConnectionError`.

    Each worker costs its node two more small processes. With a seed it has at least one more task in flight than
    `prefetch_factor` says, for the time in transit, and up to about a hundred while batches are small and cheap.

    Args:
        **actor_options: Ray's options for each worker's actor, such as `num_cpus` (1 unless given), `memory`,
            `resources`, `label_selector`, `scheduling_strategy` or `runtime_env`. Those that the loader has to decide,
            such as `name`, `lifetime` and `max_restarts`, are refused. Without a `scheduling_strategy`, workers join
            the trainer's placement group only if that captures child tasks and has room for them all.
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
