"""What `stats()` returns, and the counters behind it."""

import heapq
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from loaderpool._messages import show

SLOWEST_KEPT = 5


@dataclass(frozen=True)
class Stats:
    """How the newest iterator has fared. Print it for a table and a line of advice."""

    __module__ = "loaderpool"

    batches: int
    samples: int
    elapsed_seconds: float
    wait_seconds: float
    worker_busy: tuple[float, ...]
    slowest: tuple[tuple[Any, float], ...]
    restarts: int
    skipped: tuple[Any, ...]
    shared_bytes: int

    def __str__(self) -> str:
        rate = self.samples / self.elapsed_seconds if self.elapsed_seconds else 0.0
        busy = self.worker_busy
        if len(busy) > 8:
            workers = f"{min(busy):.0%} to {max(busy):.0%} ({len(busy)} workers)"
        else:
            workers = " ".join(f"{share:.0%}" for share in busy) or "no workers"
        rows = {
            "batches": f"{self.batches:,} ({self.samples:,} samples, {rate:,.0f} a second)",
            "loop waited": f"{self.wait_seconds:.3f} s of {self.elapsed_seconds:.3f} s ({self._waiting():.0%})",
            "workers busy": workers,
            "slowest samples": ", ".join(f"{show(i)} ({s * 1e3:.3g} ms)" for i, s in self.slowest[:3]) or "none timed",
            "restarts": str(self.restarts),
            "skipped": f"{len(self.skipped)} {show(list(self.skipped))}" if self.skipped else "0",
            "shared memory": f"{self.shared_bytes / 2**20:.1f} MiB",
        }
        return "\n".join([*(f"{name:<16} {text}" for name, text in rows.items()), self._advice()])

    def _waiting(self) -> float:
        return self.wait_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0

    def _advice(self) -> str:
        if not self.batches:
            return "No batch has been delivered yet."
        if self._waiting() < 0.1:
            return "Loading is not the bottleneck."
        if not self.worker_busy:
            return "Loading holds up the loop: set num_workers."
        if sum(self.worker_busy) / len(self.worker_busy) >= 0.7:
            return "Loading is the bottleneck: add workers, or set threads_per_worker if samples wait on storage."
        if self.slowest and self.slowest[0][1] > 10 * self.elapsed_seconds / self.batches:
            return "Slow samples hold up the loop: look at the slowest, raise prefetch_factor, or set seed."
        return "The loop waits while workers have time to spare: use persistent_workers or larger batches."


class Record:
    """The running counters of one iterator."""

    def __init__(self, workers: int = 0) -> None:
        self.started = perf_counter()
        self.ended: float | None = None
        self.batches = self.samples = self.restarts = 0
        self.waited = 0.0
        self.busy_ns = [0] * workers
        self.skipped: list[Any] = []
        self._slowest: list[tuple[Any, float]] = []

    def note_slow(self, samples: list[tuple[Any, float]]) -> None:
        self._slowest = heapq.nlargest(SLOWEST_KEPT, self._slowest + samples, key=lambda pair: pair[1])

    def stop(self) -> None:
        self.ended = self.ended or perf_counter()

    def freeze(self, shared_bytes: int) -> Stats:
        elapsed = (self.ended or perf_counter()) - self.started
        return Stats(
            batches=self.batches,
            samples=self.samples,
            elapsed_seconds=elapsed,
            wait_seconds=min(self.waited, elapsed),
            worker_busy=tuple(min(1.0, ns / 1e9 / elapsed) if ns else 0.0 for ns in self.busy_ns),
            slowest=tuple(self._slowest),
            restarts=self.restarts,
            skipped=tuple(self.skipped),
            shared_bytes=shared_bytes,
        )
