"""What `iter(loader)` returns. It owns the workers, and a persistent loader's serves every epoch."""

import threading
from dataclasses import replace
from typing import Any, NoReturn

from loaderpool._calendar import Turn
from loaderpool._engine import Engine
from loaderpool._epoch import Epoch
from loaderpool._errors import explain_limit, loud
from loaderpool._inline import InlinePool
from loaderpool._messages import CLOSED
from loaderpool._native.memory import pid
from loaderpool._native.process import Guard
from loaderpool._pinning import Pinner
from loaderpool._plan import Plan
from loaderpool._pool import Pool, ProcessPool
from loaderpool._progress import Progress
from loaderpool._protocol import Kind
from loaderpool._samplers import read_epoch
from loaderpool._stats import Record


class Iterator:
    _plan: Plan
    _pool: Pool

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        self._guard: Guard | None = None
        self._pinner: Pinner | None = None
        self._progress: Progress | None = None
        self._epoch: Epoch | None = None
        self._base_seed: int | None = None
        self._open(plan, reuse=False)

    def _restart(self, plan: Plan) -> None:
        """Moves a persistent loader's iterator on to its next epoch."""
        if self._pool.pid != pid():
            self._lock = threading.RLock()  # another thread may have held it at the fork
        with self._lock:
            reuse = self._pool.pid == pid() and not self._pool.closed and not (self._epoch and self._epoch.torn)
            if self._epoch is not None and self._pool.pid == pid():
                self._epoch.release()
            if not reuse:
                self._pool.close(hurry=True)
            # As in torch, running workers keep the dataset and the functions that they started with.
            job = self._plan.job if reuse else plan.job
            if job.kind is Kind.MAP:
                job = replace(job, batch_size=plan.job.batch_size, drop_last=plan.job.drop_last)
            self._open(replace(plan, job=job), reuse)

    def _open(self, plan: Plan, reuse: bool) -> None:
        engine = self._engine
        self._plan, self._progress, self._epoch, self._unread = plan, None, None, True
        self._record = engine.record = Record(plan.job.num_workers)
        if not reuse:
            self._base_seed = None
        engine.calendar.notice(read_epoch(plan.chain))
        # After a load the indices wait for the first next(), since Lightning sets the epoch only after iter().
        if engine.calendar.loaded is None:
            self._prepare(engine.calendar.take())
        if not reuse:
            self._start_workers()
        if self._progress is not None and plan.starts_at_once:
            self._launch()

    def _start_workers(self) -> None:
        plan = self._plan
        pool = ProcessPool(self._engine.store, plan.context) if plan.job.num_workers else InlinePool()
        try:
            self._pool = pool
            self._engine.pools.add(pool)
            if isinstance(pool, ProcessPool):
                self._guard = Guard(pool.close)
                pool.start(plan.job)
            # After the forks, since asking about an accelerator may initialise it.
            self._pinner = plan.make_pinner()
            if isinstance(pool, InlinePool) and (self._pinner or plan.job.threads > 1):
                self._guard = Guard(pool.close)
        except BaseException as error:
            explain_limit(error)
            pool.close(hurry=True)
            raise

    def _prepare(self, turn: Turn) -> None:
        self._epoch = None
        try:
            self._progress = Progress(self._plan, turn, self._base_seed, self._engine.sequel)
        except StopIteration as error:
            raise loud(error) from error
        self._base_seed = self._progress.base_seed
        self._engine.calendar.overlook(read_epoch(self._plan.chain))
        if self._engine.record is self._record:
            self._engine.progress = self._progress

    def _launch(self) -> Epoch:
        assert self._progress is not None
        self._epoch = Epoch(self._progress, self._pool, self._engine.store, self._record, self._pinner)
        self._epoch.start()
        # Prefetching may have finished a sampler that counts its own epochs.
        self._engine.calendar.overlook(read_epoch(self._plan.chain))
        return self._epoch

    def __iter__(self) -> "Iterator":
        return self

    def __len__(self) -> int:
        return self._plan.batch_count()

    def __bool__(self) -> bool:
        return True  # and not whatever __len__ makes of it

    def __next__(self) -> Any:
        if self._guard is not None and self._pool.pid != pid():
            raise RuntimeError("This iterator belongs to the process that this one was forked from. Call iter() anew.")
        with self._lock:
            if self._unread or self._epoch is None:
                return self._first()
            return self._epoch.next()

    def _first(self) -> Any:
        calendar = self._engine.calendar
        if self._pool.closed and self._epoch is None:
            raise RuntimeError(CLOSED)
        if self._progress is None or (self._engine.record is self._record and not self._pool.closed):
            calendar.notice(read_epoch(self._plan.chain))
            if self._progress is None or calendar.overridden:
                turn = calendar.take()
                if self._progress is None or not self._progress.serves(turn):
                    self._prepare(turn)
        assert self._progress is not None
        epoch, turn = self._epoch or self._launch(), self._progress.turn
        self._unread = False
        try:
            return epoch.next()
        except StopIteration:
            # The state was taken after the last batch, which an unsized sampler or stream couldn't tell.
            if turn.resumed is None or turn.named or not turn.resumed.under_way:
                raise
        self._open(self._plan, reuse=not self._pool.closed)
        return self._first()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator can't be pickled. Save the loader's state_dict() instead.")
