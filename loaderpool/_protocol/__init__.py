"""What the training process and its workers say to each other, whichever pool carries it.

- A worker gets one `WorkerSpec`, an `EpochStart` for each epoch, and a `Task` for each batch.
- It answers its tasks in order, with one `Reply` each, except those of an epoch that has been abandoned.
- Between processes, all but the spec travel as a `Message`, which only csrc's messages.pyx defines.
"""

from loaderpool._native.messages import Message, Request, SlabId
from loaderpool._native.tasks import Outcome, Reply, Task

from . import worker_info
from .phases import Phase, activity
from .tasks import (
    READ_ALONE,
    ChangeReport,
    Difference,
    EpochStart,
    Notes,
    RestartCause,
    RngHandoff,
    Role,
    UnsplitEvidence,
    WorkerSpec,
    discard,
)
from .worker_info import get_worker_info
