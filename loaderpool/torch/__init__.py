"""torch's DataLoader on loaderpool's engine, and helpers for the frameworks that would replace it."""

from loaderpool.torch._accelerate import TrainerMixin, prepare, skip_first_batches
from loaderpool.torch._loader import DataLoader

__all__ = ["DataLoader", "TrainerMixin", "prepare", "skip_first_batches"]
