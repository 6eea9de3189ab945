"""Keeps tasks in flight and delivers their batches: the iterator, the pipeline under it, and its supervisor.

- An epoch never ends early in silence. After an error that ends the workers, every `next()` raises.
- A batch counts as delivered only at the moment when the loop gets it.
- The iterator owns its workers, and the loader holds it only if they are persistent. Dropping it ends them.
- Sources and pools are known only by their interfaces, never by their classes.
"""

from . import forks
from .history import BatchInfo, EpochRecord, History, settings_of, shown_epoch
from .iterator import Iterator
from .locked_memory import LockStage
from .pipeline import END
from .plan import BetweenIterators, Plan
from .stages import Stage
from .stats import Stats
from .supervisor import wait_for_replies
from .transfer import Sent, Transfer
