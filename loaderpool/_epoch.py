"""One epoch under way. It joins a source, the scheduler and a pool; `next` is the path of every batch."""

import errno
import threading
import warnings
from time import perf_counter
from typing import Any

from loaderpool import _shutdown
from loaderpool._errors import explain_limit, loud
from loaderpool._faults import Supervisor, account_skips, indices_of
from loaderpool._messages import CLOSED, INTERRUPTED, clean_index, explain_closed_descriptor
from loaderpool._pinning import Pinner, PinStage
from loaderpool._pool import Pool, ProcessPool
from loaderpool._progress import Progress
from loaderpool._protocol import BATCH, BROKEN, ENDED, Death, Kind, Task
from loaderpool._reply import Reply
from loaderpool._scheduler import Scheduler
from loaderpool._slabs import Store, descriptor_allowance
from loaderpool._sources import FeedSource, StreamSource
from loaderpool._stats import Record

# Finished batches may gather behind a slow one up to this many bytes for each worker.
BUDGET_PER_WORKER = 64 << 20
_MOST_GATHERED = 1024
_MOST_GATHERED_SLABS = 256
# Even with batches in hand, look this often for deaths and for workers that have run out of tasks.
_LOOK_EVERY = 0.001
# Waiting is counted in slices, and never as more than a slice, so that Ctrl-Z causes no timeout.
_SLICE = 0.1


class Epoch:
    def __init__(self, progress: Progress, pool: Pool, store: Store, record: Record, pinner: Pinner | None) -> None:
        self._plan = plan = progress.plan
        self._source = source = progress.source
        self._pool = pool
        self._store = store
        self._record = record
        job = plan.job
        workers, keyed = job.makers, progress.keys is not None
        # Without workers a batch is made on demand, or one early if it is pinned and that changes no draw.
        self._on_demand = not job.num_workers
        depth = job.prefetch_factor if job.num_workers else 2 if pinner and keyed and job.kind is Kind.MAP else 1
        any_worker = keyed and job.kind is not Kind.STREAM
        budget = workers * BUDGET_PER_WORKER if any_worker and job.num_workers else 0
        self._scheduler = Scheduler(
            workers,
            depth,
            balanced=any_worker or not plan.in_order,
            in_order=plan.in_order,
            budget=budget,
            turn=source.turn if isinstance(source, StreamSource) else 0,
        )
        # Each batch costs at least this much of the budget, which bounds their number and their descriptors.
        self._least_cost = budget // _MOST_GATHERED
        self._least_slab_cost = budget // descriptor_allowance(_MOST_GATHERED_SLABS)
        # Only strict turns over a map-style dataset make room for a task at no other time than a delivery.
        self._refills_early = any_worker or not plan.in_order or job.kind is not Kind.MAP
        self._begins = progress.begins()
        self._supervisor = (
            Supervisor(pool, plan, self._scheduler, self._begins, record) if isinstance(pool, ProcessPool) else None
        )
        self._pinner = pinner
        self._events: Pool | PinStage = pool
        self._feeder = workers if isinstance(source, FeedSource) else None
        self._feeder_reads = 0  # asked for and not yet answered
        self._feeder_window = workers * depth
        self._looked = 0.0
        self._failed: Task | None = None
        self._warned_unsplit = job.for_torch
        self._over: BaseException | None = None
        # True while an exception, such as KeyboardInterrupt, would leave the bookkeeping half done.
        self.torn = False

    def start(self) -> None:
        try:
            self.torn = True
            self._pool.end_reader()
            self._pool.begin(self._plan.job, self._begins)
            for worker, begin in enumerate(self._begins):
                if begin.mark.ended and worker != self._feeder:
                    self._scheduler.retire(worker)
            if self._pinner is not None:
                self._events = PinStage(self._pool, self._pinner, self._store, self._feeder)
            if not self._on_demand:
                self._fill()
            self.torn = False
        except BaseException as error:
            self._abort(error)
            raise

    def next(self) -> Any:
        started = perf_counter()
        try:
            if self._over is not None or self.torn or self._pool.closed:
                raise self._refusal()
            self.torn = True
            task = self._advance(started)
            reply: Reply = task.reply
            task.reply = None
            error = None if reply.kind == BATCH else reply.take()
            if error is None and (reply.notes is not None or task.omit):
                error = self._read_notes(task, reply)
            if error is None:
                try:
                    batch = reply.take(self._store.may_lend())
                except Exception as unpickling:
                    error = unpickling
            if error is not None:
                # It counts as delivered only if the loop goes on, so a state saved on the way out retries it.
                self._failed = task
                self.torn = False
                try:
                    raise loud(error)
                finally:
                    del error
            self._record.batches += 1
            self._record.samples += reply.samples
            self._source.delivered(task, reply.notes)
            self.torn = False
            return batch
        except BaseException as escaping:
            if self._pool.closed and self._over is None and isinstance(escaping, OSError | LookupError):
                self.torn = False
                raise self._refusal() from None  # another thread closed it under us
            if self.torn:
                self._abort(escaping)
            raise
        finally:
            self._record.waited += perf_counter() - started

    def _advance(self, now: float) -> Task:
        """Takes the next finished task out of the scheduler, and sends others in its place."""
        scheduler = self._scheduler
        if self._failed is not None:
            self._source.delivered(self._failed, None)
            self._failed = None
        if self._on_demand:
            self._fill()
        if self._on_demand or now - self._looked > _LOOK_EVERY:
            self._looked = now
            self._absorb(self._events.wait(0))
        while True:
            task = scheduler.pop() or self._wait()
            if task.reply.kind != ENDED:
                break
            assert isinstance(self._source, StreamSource)
            self._source.ended(task.worker)
        if not self._on_demand:
            self._fill()
        return task

    def _fill(self) -> None:
        scheduler, source = self._scheduler, self._source
        if self._feeder is not None:
            self._ask_feeder(self._feeder)
        while (worker := scheduler.pick()) is not None and (task := source.pull()) is not None:
            scheduler.add(task, worker)
            self._pool.submit(worker, task)

    def _ask_feeder(self, feeder: int) -> None:
        assert isinstance(self._source, FeedSource)
        ahead = self._feeder_reads + len(self._source.inbox) + (self._scheduler.undelivered if self._on_demand else 0)
        for _ in range(0 if self._source.exhausted else self._feeder_window - ahead):
            self._feeder_reads += 1
            self._pool.submit(feeder, Task(self._feeder_reads, 0, None))

    def _wait(self) -> Task:
        scheduler, supervisor, slice_ = self._scheduler, self._supervisor, _SLICE
        if self._plan.timeout:
            slice_ = min(_SLICE, self._plan.timeout)
        counted = perf_counter()
        if supervisor is not None:
            supervisor.reset_clock()
        while True:
            if self._refills_early:
                scheduler.stretch()
                self._fill()
            if self._source.exhausted and not scheduler.undelivered:
                raise self._finish()
            self.torn = False
            try:
                ready = self._events.wait(slice_)
            except OSError as error:  # ours, or one that a signal handler raised
                self.torn = error.errno == errno.EBADF
                raise
            if self._pool.closed:
                raise self._refusal()
            self.torn = True
            self._absorb(ready)
            self._looked = now = perf_counter()
            if task := scheduler.pop():
                return task
            if supervisor is not None and now - counted >= slice_:
                pinning = isinstance(self._events, PinStage) and self._events.pinning
                slice_ = min(_SLICE, supervisor.on_wait(min(now - counted, 2 * _SLICE), pinning))
                counted = perf_counter()

    def _absorb(self, ready: list[Any]) -> None:
        for event in self._events.collect(ready):
            if type(event) is Death:
                assert self._supervisor is not None
                self._supervisor.on_death(event.worker)
                continue
            assert type(event) is Reply
            if event.kind == BROKEN:
                raise loud(event.take())
            if event.worker == self._feeder:
                assert isinstance(self._source, FeedSource)
                self._feeder_reads -= 1
                self._source.inbox.append(event if event.kind == BATCH else event.take())
                continue
            if event.kind == ENDED:
                self._scheduler.retire(event.worker)
            if event.busy_ns:
                self._record.busy_ns[event.worker] += event.busy_ns
            least = self._least_cost if event.file is None else self._least_slab_cost
            self._scheduler.finish(event.worker, event.number, event, max(event.size, least))

    def _read_notes(self, task: Task, reply: Reply) -> BaseException | None:
        notes = reply.notes
        if notes is not None and notes.slow:
            indices = indices_of(task, self._plan)
            self._record.note_slow([(i if indices is None else clean_index(indices[i]), s) for s, i in notes.slow])
        if notes is not None and notes.unsplit and not self._warned_unsplit:
            self._warned_unsplit = True
            warnings.warn(
                f"{self._plan.job.num_workers} workers read this stream, and it never asks which worker it is in, so "
                "each item probably comes once from each. Split it with get_worker_info(), or use loaderpool.Feed.",
                stacklevel=5,
            )
        if task.omit or (notes is not None and notes.skipped):
            return account_skips(task, reply, self._plan, self._record)
        return None

    def _finish(self) -> BaseException:
        if self._source.error is not None:
            return loud(self._source.error)
        self._over = StopIteration()
        self.release()
        self.torn = False
        if not self._plan.persistent:
            self._pool.close()
        return StopIteration()

    def release(self) -> None:
        """Lets go of what the loader would otherwise keep through this epoch's source."""
        self._record.stop()
        self._pool.end_reader()
        if isinstance(self._source, FeedSource):
            self._source.inbox.clear()

    def _abort(self, error: BaseException) -> None:
        """Ends the workers, and has every later `next` raise, since a short epoch would be silent."""
        if self._over is None:
            explain_limit(error)
            explain_closed_descriptor(error)
            self._over = error if isinstance(error, Exception) else RuntimeError(INTERRUPTED)
        self._pool.close(hurry=True)
        self.release()

    def _refusal(self) -> BaseException:
        if isinstance(self._over, StopIteration):
            return StopIteration()
        if self._over is not None:
            return self._over.with_traceback(None)
        if _shutdown.exiting and threading.current_thread().daemon:
            return SystemExit()  # ends a daemon thread quietly
        return RuntimeError(INTERRUPTED if self.torn else CLOSED)
