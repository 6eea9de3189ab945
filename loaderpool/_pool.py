"""The worker processes of one iterator: tasks go in, and replies and deaths come out."""

import contextlib
import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Sequence
from signal import SIGKILL
from typing import Any

from loaderpool import _codec, _shutdown, _worker_life
from loaderpool._errors import explain_limit
from loaderpool._native.channel import Channel, Frame, wait
from loaderpool._native.descriptor import Descriptor, event_counter
from loaderpool._native.memory import pid
from loaderpool._native.process import uninterrupted
from loaderpool._process import WorkerProcess, wait_for_exit
from loaderpool._protocol import BATCH, BEGIN, ENDED, INLINE, SLAB, TASK, Begin, Death, Job, Kind, Task
from loaderpool._reply import Reply
from loaderpool._slabs import Shelf, Store

Event = Reply | Death
_CHECK_EVERY = 0.1  # seconds between looks at a worker that has no pidfd
_KILL_WAIT = 5.0


class Pool:
    """What an epoch needs of its workers, whether they are processes or the calling thread.

    `wait` changes nothing, so an exception from a signal handler is harmless there. A pinning thread
    may be the one that calls `wait` and `collect`; everything else belongs to the loop's thread.
    """

    def __init__(self) -> None:
        self.pid = pid()
        self.closed = False
        self.stop_reader: Callable[[], None] | None = None  # set by a pinning thread

    def begin(self, job: Job, begins: Sequence[Begin]) -> None:
        """Starts an epoch, with one Begin for each worker. Replies from earlier ones are dropped."""
        raise NotImplementedError

    def submit(self, worker: int, task: Task) -> None:
        raise NotImplementedError

    def wait(self, seconds: float) -> list[Any]:
        raise NotImplementedError

    def collect(self, ready: list[Any]) -> list[Event]:
        raise NotImplementedError

    def wake(self) -> None:
        """Ends a `wait` on another thread."""
        raise NotImplementedError

    def end_reader(self) -> None:
        stop, self.stop_reader = self.stop_reader, None
        if stop is not None and self.pid == pid():
            uninterrupted(stop)

    def surrender(self) -> list[WorkerProcess]:
        self.closed = True
        _shutdown.forget(self)
        self.end_reader()
        return []

    def close(self, hurry: bool = False) -> None:
        # In a forked child the workers are the parent's, and hanging up would end them.
        if self.pid == pid():
            uninterrupted(lambda: self._close(hurry))

    def _close(self, hurry: bool) -> None:
        self.surrender()


class ProcessPool(Pool):
    """Holds nothing of the user's, so that a dataset which refers to its loader can still be collected."""

    def __init__(self, store: Store, context: Any) -> None:
        super().__init__()
        self._store = store
        self._context = context or multiprocessing.get_context()
        self.processes: list[WorkerProcess] = []
        self._shelves: list[Shelf] = []
        self.generation = 0
        try:
            self._waker = event_counter()
        except OSError as error:
            explain_limit(error)
            raise
        self._owners: dict[Channel | Descriptor, WorkerProcess] = {}
        self._watched: tuple[Channel | Descriptor, ...] = ()
        self._unwatched: list[WorkerProcess] = []  # those without a pidfd
        self._checked = 0.0
        # A worker may read the feeder's slab even after the epoch that wanted its items has gone.
        self._relayed: dict[tuple[int, int, int], Reply] = {}
        _shutdown.close_at_exit(self)

    def start(self, job: Job) -> None:
        for worker in range(job.num_workers + (job.kind is Kind.FEED)):
            self._shelves.append(self._store.take_shelf())
            self.processes.append(WorkerProcess(worker))
            self._launch(self.processes[worker], job)

    def _launch(self, process: WorkerProcess, job: Job) -> None:
        process.start(self._context, _worker_life.main, job)
        for slab_id, (_, file) in self._shelves[process.worker].slabs.items():
            process.channel.send(SLAB, (slab_id,), descriptor=file)

    def _watch(self, process: WorkerProcess, on: bool) -> None:
        for source in process.channel, process.handle:
            if on and source is not None:
                self._owners[source] = process
            elif source is not None:
                self._owners.pop(source, None)
        self._watched = (self._waker, *self._owners)
        self._unwatched = [p for p in self.processes if p.handle is None and p.channel in self._owners]

    def begin(self, job: Job, begins: Sequence[Begin]) -> None:
        self.generation += 1
        for process, begin in zip(self.processes, begins):
            # In stock mode an abandoned task still has to make its draws, as it would in torch.
            if begin.keys is not None and job.kind is Kind.MAP:
                process.board.abandon_before(self.generation)
            process.channel.send(BEGIN, (), pickle.dumps(begin))
            if process.channel not in self._owners:
                self._watch(process, True)

    def submit(self, worker: int, task: Task) -> None:
        keys, size, file = task.keys, 0, None
        if keys is None or (type(keys) is list and keys and type(keys[0]) is int):
            body = pickle.dumps(keys)
        elif type(keys) is Reply:  # a Feed's items go on as the feeder packed them
            body, size, file = keys.message if isinstance(keys.message, bytes) else b"", keys.size, keys.file
            self._relayed[worker, self.generation, task.number] = keys
        else:
            body = _codec.encode(keys, "indices").to_bytes()
            size = len(body)
        channel = self.processes[worker].channel
        omit = pickle.dumps(list(task.omit)) if task.omit else b""
        channel.send(TASK, (self.generation, task.number, task.place, task.probe, size), body, omit, file)
        if self.stop_reader is not None and channel.backlog:
            self.wake()

    def wait(self, seconds: float) -> list[Any]:
        return wait(self._watched, min(seconds, _CHECK_EVERY) if self._unwatched else seconds)

    def wake(self) -> None:
        if self._waker.intact():
            os.write(self._waker.fd, (1).to_bytes(8, "little"))

    def collect(self, ready: list[Any]) -> list[Event]:
        events: list[Event] = []
        if self._unwatched and time.monotonic() - self._checked >= _CHECK_EVERY:
            self._checked = time.monotonic()
            for process in self._unwatched:
                if process.exited():
                    self._bury(process, events)
        for source in ready:
            owner = self._owners.get(source)
            if owner is None:
                if source is self._waker and source.intact():
                    with contextlib.suppress(BlockingIOError):
                        os.read(source.fd, 8)
            elif source is owner.channel:
                source.flush()
                self._read(owner.worker, source.receive(), events)
                if source.ended:
                    self._bury(owner, events)
            else:
                self._bury(owner, events)
        return events

    def _bury(self, process: WorkerProcess, events: list[Event]) -> None:
        self._read(process.worker, process.channel.receive(drain=True), events)
        self._watch(process, False)
        events.append(Death(process.worker))

    def _read(self, worker: int, frames: list[Frame], events: list[Event]) -> None:
        for frame in frames:
            generation, number, slab, size, samples, busy_ns, trimmed = frame.words
            kind = frame.kind
            reply = Reply(worker, kind, number, samples, busy_ns, pickle.loads(frame.notes) if frame.notes else None)
            if kind == BATCH:
                reply.size = size
                if slab == INLINE:
                    reply.message = frame.body
                else:
                    reply.message, reply.file = self._shelves[worker].lease(slab, frame.descriptor, size)
            elif kind != ENDED:
                reply.value = pickle.loads(frame.body)
            if self._relayed:
                self._relayed.pop((worker, generation, number), None)
            if trimmed:
                self._shelves[worker].sweep()
            if generation == self.generation:
                events.append(reply)

    def kill(self, worker: int) -> bool:
        """Returns whether it died. Its Death comes through `collect` like any other."""
        self.processes[worker].send_signal(SIGKILL)
        return not wait_for_exit([self.processes[worker]], time.monotonic() + _KILL_WAIT)

    def replace(self, worker: int, job: Job, begin: Begin) -> None:
        """Starts a worker in place of one that has exited."""
        uninterrupted(self.processes[worker].release)
        self._shelves[worker].reclaim()
        for key in [key for key in list(self._relayed) if key[0] == worker]:
            del self._relayed[key]
        process = self.processes[worker] = WorkerProcess(worker)
        self._launch(process, job)
        process.channel.send(BEGIN, (), pickle.dumps(begin))
        self._watch(process, True)
        self.wake()

    def surrender(self) -> list[WorkerProcess]:
        was_closed = self.closed
        super().surrender()
        if was_closed:
            return []
        self.wake()
        self._owners, self._watched, self._unwatched = {}, (), []
        return self.processes

    def _close(self, hurry: bool) -> None:
        processes = self.surrender()
        try:
            _shutdown.end(processes, hurry)
        finally:
            self._waker.close()
            self._relayed.clear()
            if processes:
                shelves, self._shelves, self.processes = self._shelves, [], []
                self._store.put_back([shelf for shelf, process in zip(shelves, processes) if process.exited()])
