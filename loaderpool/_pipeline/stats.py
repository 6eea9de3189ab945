"""What `stats()` returns, and the counters behind it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from loaderpool._compat import cpus
from loaderpool._errors import clean_index, ignoring, show
from loaderpool._native.totals import Totals
from loaderpool._order import OpenEpoch, Source
from loaderpool._protocol import Notes

from .transfer import Transfer

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True, repr=False)
class Stats:
    """What `loader.stats()` says of the newest iterator. Print it for a table and a line of advice.

    Attributes:
        batches: Batches delivered so far.
        samples: The samples in them.
        elapsed_seconds: Time since `iter()`.
        wait_seconds: The part of it that the loop spent in `next()`.
        worker_busy: The share of it that each worker was busy, from 0 to 1.
        slowest: Up to five `(index, seconds)`, the slowest sample first.
        restarts: Workers that were replaced.
        skipped: The indices that were left out.
        shared_bytes: The size of the loader's shared memory.
        shortcut: A line that names the faster way in which the batches were made, or None.
        shortcut_hint: A line that names the step or the line of code which keeps them from being made faster, and
            what to change, or None.
    """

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
    shortcut: str | None = None
    shortcut_hint: str | None = None
    _split: tuple[float, ...] = ()  # of the workers' time: fetching, collating, handing over
    _copy_wait: float | None = None
    _remarks: tuple[tuple[str, str], ...] = ()  # further rows of the table
    _hint: str = ""  # advice that goes before any other
    _used_up: frozenset[str] = frozenset()  # options that no advice may name

    def __repr__(self) -> str:
        rare = {"restarts": self.restarts, "skipped": self.skipped, "shortcut": self.shortcut}
        more = "".join(f", {name}={show(value)}" for name, value in rare.items() if value)
        return (
            f"Stats(batches={self.batches}, samples={self.samples}, elapsed_seconds={self.elapsed_seconds:.3f}, "
            f"wait_seconds={self.wait_seconds:.3f}{more})"
        )

    def __str__(self) -> str:
        rate = self.samples / self.elapsed_seconds if self.elapsed_seconds else 0.0
        busy = self.worker_busy
        if len(busy) > 8:
            workers = f"{min(busy):.0%} to {max(busy):.0%} ({len(busy)} workers)"
        else:
            workers = " ".join(f"{share:.0%}" for share in busy) or "no workers"
        if self._split:
            workers += ", of which {:.0%} fetching, {:.0%} collating and {:.0%} handing over".format(*self._split)
        rows = {
            "batches": f"{self.batches:,} ({self.samples:,} samples, {rate:,.0f} a second)",
            "loop waited": f"{self.wait_seconds:.3f} s of {self.elapsed_seconds:.3f} s ({self._waiting():.0%})",
            "wait for copies": self._copy_wait is not None and f"{self._copy_wait:.3f} s",
            "workers busy": workers,
            "shortcut": self.shortcut,
            "left slow" if self.shortcut else "no shortcut": self.shortcut_hint,
            **dict(self._remarks),
            "slowest samples": ", ".join(f"{show(i)} ({s * 1e3:.3g} ms)" for i, s in self.slowest[:3]) or "none timed",
            "restarts": str(self.restarts),
            "skipped": f"{len(self.skipped)} {show(list(self.skipped))}" if self.skipped else "0",
            "shared memory": f"{self.shared_bytes / 2**20:.1f} MiB",
        }
        return "\n".join([*(f"{name:<16} {text}" for name, text in rows.items() if text), self._advice()])

    def _waiting(self) -> float:
        return self.wait_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0

    def _advice(self) -> str:
        if not self.batches:
            return "No batch has been delivered yet."
        if self._hint:
            return self._hint
        if self._waiting() < 0.1:
            return "Loading is not the bottleneck."
        if not self.worker_busy:
            return "Loading holds up the loop: set num_workers."
        if sum(self.worker_busy) / len(self.worker_busy) >= 0.7:
            cause, remedy = "Loading is the bottleneck", "add workers if CPUs are free"
            options = {"threads_per_worker": "threads_per_worker if samples wait"}
        elif self.slowest and self.slowest[0][1] > 10 * self.elapsed_seconds / self.batches:
            cause, remedy = "Slow samples hold up the loop", "look at the slowest"
            options = {"prefetch_factor": "raise prefetch_factor", "seed": "set seed"}
        else:
            cause, remedy = "The loop waits while workers have time to spare", "use larger batches"
            options = {"persistent_workers": "set persistent_workers"}
        remedies = [remedy, *(text for option, text in options.items() if option not in self._used_up)]
        return f"{cause}: {', or '.join(remedies)}."


class Counters:
    """The running counters of one iterator."""

    def __init__(self, source: Source | None = None) -> None:
        self.totals = Totals(source.options.num_workers if source else 0)
        self.lasted: float | None = None if source else 0.0  # seconds, once the epoch has ended
        self.restarts = 0
        self.skipped: list[Any] = []
        self.could_overlap = False
        self.remarks: dict[str, str] = {}
        self.transfer: Transfer | None = None
        self._used_up = _used_up(source) if source and source.options.num_workers else frozenset[str]()
        self._own_threads = source is not None and source.options.threads_per_worker > 1
        self._samplers = [type(each).__name__ for each in source.samplers.foreign] if source else []
        self._slowest: list[tuple[Any, float]] = []
        self._shortcut: str | None = None
        self._shortcut_hint: str | None = None
        self._other_threads = 0.0

    def note(self, notes: Notes, names: Sequence[Any] | None) -> None:
        """`names` are those of the batch's samples, or None for a stream."""
        if notes.slow:
            with ignoring(Exception):  # the user's code may have changed the names, and a figure is worth no batch
                slow = [(i if names is None else names[i], seconds) for seconds, i in notes.slow]
                self._slowest = sorted(self._slowest + slow, key=itemgetter(1), reverse=True)[: Notes.SLOWEST_KEPT]
        if notes.shortcut and (notes.shortcut[0] or not self._shortcut):
            self._shortcut, self._shortcut_hint = notes.shortcut
        self._other_threads += notes.other_threads

    def note_length(self, epoch: OpenEpoch, length_was_asked: bool) -> None:
        if length_was_asked and not (epoch.upcoming.resumed and epoch.upcoming.resumed.position.finished):
            with ignoring(TypeError, NotImplementedError):
                if (batches := epoch.order.position().batches) < (expected := epoch.source.batch_count()):
                    self.remarks["short epoch"] = (
                        f"{batches:,} batches, where len(loader) said {expected:,}. Check the stream's __len__. With "
                        "drop_last, each worker drops its own last batch, which loaderpool.Feed avoids"
                    )

    def _hint(self, elapsed: float, busy: float) -> str:
        totals = self.totals
        if self._samplers and totals.sampling > max(0.1 * elapsed, 0.5 * totals.waited):
            return (
                f"The sampler ({' over '.join(self._samplers)}) takes {totals.sampling / elapsed:.0%} of the time, on "
                "the loop's own thread: make it cheaper, or compute its indices beforehand."
            )
        pools_compete = not self._own_threads and self._other_threads > 0.2 * busy > 0.02
        if pools_compete and totals.waited > 0.1 * elapsed and 2 * len(totals.busy_ns) >= cpus.usable_cpus():
            unset = [f"{name}={value}" for name, value in _ONE_THREAD.items() if os.environ.get(name) != value]
            settings = ", ".join([*unset, "cv2.setNumThreads(0)"])
            return f"Thread pools inside the workers compete for the CPUs: give each one thread, as with {settings}."
        if self.could_overlap and totals.batches > 1 and totals.first_wait > max(0.03 * elapsed, 0.5 * totals.waited):
            options = [name for name in ("persistent_workers", "overlap_epochs") if name not in self._used_up]
            return f"The loop waits mostly at the epoch's start: set {' and '.join(options)}."
        return ""

    def stop(self) -> None:
        if self.lasted is None:
            self.lasted = self.totals.elapsed()

    def freeze(self, shared_bytes: int) -> Stats:
        totals = self.totals
        elapsed = totals.elapsed() if self.lasted is None else self.lasted
        busy, waited = sum(totals.busy_ns), totals.waited - (self.transfer.seconds_ahead if self.transfer else 0)
        split = totals.fetch_ns, totals.load_ns - totals.fetch_ns, busy - totals.load_ns
        return Stats(
            batches=totals.batches,
            samples=totals.samples,
            elapsed_seconds=elapsed,
            wait_seconds=min(max(waited, 0.0), elapsed),
            worker_busy=tuple(min(1.0, ns / 1e9 / elapsed) if ns else 0.0 for ns in totals.busy_ns),
            slowest=tuple((clean_index(key), seconds) for key, seconds in self._slowest),
            restarts=self.restarts,
            skipped=tuple(self.skipped),
            shared_bytes=shared_bytes,
            shortcut=self._shortcut,
            shortcut_hint=self._shortcut_hint,
            _split=tuple(ns / busy for ns in split) if busy else (),
            _copy_wait=None if self.transfer is None else self.transfer.seconds_waited,
            _remarks=tuple(self.remarks.items()),
            _hint=self._hint(elapsed, busy / 1e9),
            _used_up=self._used_up,
        )


def _used_up(source: Source) -> frozenset[str]:
    """The options that are set, or that would do nothing for this loader's speed."""
    options = source.options
    used = {
        "persistent_workers": options.persistent_workers,
        "prefetch_factor": options.prefetch > 2,
        "seed": options.seed is not None or not source.any_worker,
        "threads_per_worker": options.threads_per_worker > 1 or not source.any_worker,
    }
    return frozenset(name for name, is_used in used.items() if is_used)
