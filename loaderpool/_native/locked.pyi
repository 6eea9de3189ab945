from loaderpool._native.memory import Region

class LockedPool:
    @property
    def closed(self) -> bool: ...
    @property
    def lock_errno(self) -> int:
        """Why `mlock` first failed, or 0."""
    def take(self, size: int) -> LockedLease: ...
    def tick(self, age: int) -> None:
        """Unmaps the buffers that have been free for more than `age` ticks."""
    def close(self) -> None:
        """Unmaps the free buffers now, and the leased ones as they come back."""

class LockedLease(Region): ...
