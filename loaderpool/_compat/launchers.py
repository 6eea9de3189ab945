"""The environment variables in which torchrun, Open MPI, MPICH and srun tell a process its place."""

from typing import NamedTuple


class Launcher(NamedTuple):
    rank: str
    world_size: str
    local_ranks: str  # how many are on this machine


# SLURM_NTASKS is also set in the batch script, where just one process runs. The step's are set only by srun.
# Its tasks for each node read like "4(x2),3".
SRUN = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")
# An inner launcher comes before one that may have started it.
LAUNCHERS = (
    Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    SRUN,
)
