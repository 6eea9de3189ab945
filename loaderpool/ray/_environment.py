"""The environment variables that a worker on another machine needs, to read what a local one would."""

import os

import ray

from loaderpool._compat import LAUNCHERS

# Streams split themselves among the ranks by these. Others may be secrets, or true only of this machine.
_RANKS = [
    *(name for launcher in LAUNCHERS for name in launcher),
    *("LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK", "MPI_LOCALRANKID", "PMIX_RANK"),
    *("SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NODEID", "SLURM_NNODES"),
    *("SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"),
]


def environment_for_workers() -> dict[str, str]:
    # Workers that each take their part of a set have to agree on its order, as forked ones do.
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    ranks = {name: os.environ[name] for name in _RANKS if name in os.environ}
    return ranks | {"PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else "0"}


def take_environment(variables: dict[str, str]) -> None:
    """In an actor. A launcher may have started its node too, and that rank isn't the trainer's."""
    for name in set(_RANKS) - ray.get_runtime_context().runtime_env.get("env_vars", {}).keys():
        os.environ.pop(name, None)
    os.environ.update(variables)
