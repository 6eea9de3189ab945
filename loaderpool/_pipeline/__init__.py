"""Keeps tasks in flight and delivers their batches: the iterator, the pipeline under it, and its supervisor."""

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
