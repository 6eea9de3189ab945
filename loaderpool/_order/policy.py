"""How a training framework changes what a loader saves and loads."""

from .checkpoint import Checkpoint


class ResumePolicy:
    """The interface, with the answers for a loader on its own."""

    tolerant = False  # a run restarts whatever the state, as it would with torch's loader
    shown: Checkpoint | None = None  # where the framework's loop is, if that has read ahead

    def loading(self, checkpoint: Checkpoint) -> Checkpoint:
        """What the loader is to take the state for."""
        return checkpoint

    def loaded(self, checkpoint: Checkpoint) -> None:
        pass

    def agree(self, anew: frozenset[bool]) -> frozenset[bool]:
        """Before each epoch's first batch: `EpochOrder.anew` for all ranks together."""
        return anew
