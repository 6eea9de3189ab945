"""The pool of worker processes on this machine. This file is compiled."""

import multiprocessing
import pickle
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from signal import SIGKILL
from typing import Any

from loaderpool._batch import SlabCache, WorkerSlabs, decode, descriptor_allowance, encode
from loaderpool._compat import framework
from loaderpool._native.descriptor import Descriptor, memory_file
from loaderpool._native.link import Link
from loaderpool._native.memory import HEADER, Slab
from loaderpool._native.poller import Poller
from loaderpool._native.process import with_signals_held
from loaderpool._options import Options
from loaderpool._protocol import EpochStart, Message, Reply, Request, WorkerSpec
from loaderpool._worker import TensorCopies

from .message_pool import BUDGET_PER_WORKER, MOST_GATHERED, MessagePool
from .process import ProcessHandle, WorkerProcess, wait_for_exit
from .shutdown import Shutdown
from .status import Exit, WorkerStatus

_MOST_GATHERED_SLABS = 256  # each takes a descriptor
_LONG_TASK = 24 << 10  # bytes of indices
_MOST_LONG_TASKS = 16  # for each worker, since each takes a descriptor
_CHECK_EVERY = 0.1  # seconds between looks at a worker that has no pidfd
_KILL_WAIT = 5.0


def makes_processes(context: Any) -> bool:
    return not (isinstance(kind := getattr(context, "Process", None), type) and issubclass(kind, threading.Thread))


def _context_of(options: Options) -> Any:
    return options.multiprocessing_context or multiprocessing.get_context()


def check_context(context: Any) -> None:
    if not makes_processes(context):
        raise ValueError(
            "This multiprocessing_context makes threads, and loaderpool's workers have to be processes. Leave it out, "
            "or use num_workers=0 with threads_per_worker."
        )


class ProcessPool(MessagePool):
    """Holds no dataset, so that one which refers to its loader can still be collected."""

    def __init__(self, cache: SlabCache) -> None:
        super().__init__()
        self._cache, self._poller = cache, Poller()
        self._processes: list[WorkerProcess] = []
        self._slabs: list[WorkerSlabs] = []
        self._lacks_pidfds = False
        self._shutdown = Shutdown(self._processes, self._stop_reading, self._release)

    def start(self, specs: Sequence[WorkerSpec]) -> None:
        self.budget = specs[0].options.num_workers * BUDGET_PER_WORKER
        self._context = _context_of(specs[0].options)
        check_context(self._context)
        self._shared_memory = framework().shared_memory()
        self._slabs = self._cache.take(len(specs))
        self._launch(specs)

    def forks(self, options: Options) -> bool:
        return bool(_context_of(options).get_start_method() == "fork")

    def _launch(self, specs: Sequence[WorkerSpec]) -> None:
        with closing(TensorCopies()) as copies:
            for spec in specs:
                self._shutdown.exclusively(partial(self._start_process, spec, copies))
                if self.closed:
                    raise RuntimeError("The pool was closed while it started a worker.")

    def _start_process(self, spec: WorkerSpec, copies: TensorCopies) -> None:
        if self.closed:
            return
        worker, slabs, replaces = spec.id, self._slabs[spec.id], spec.id < len(self._processes)
        costs = self.budget // MOST_GATHERED, self.budget // descriptor_allowance(_MOST_GATHERED_SLABS)
        link = Link(worker, encode, decode, self._cache.may_lend, *costs)
        process = WorkerProcess(worker, spec.role, link.unanswered)
        self._processes[worker : worker + 1], self._links[worker : worker + 1] = [process], [link]
        process.start(self._context, spec, self._shared_memory, copies, replaces)
        self._poller.watch(process.channel, process.pidfd, link, slabs)
        self._lacks_pidfds |= process.pidfd is None
        for slab_id, (_, file) in slabs.slabs.items():
            self._poller.send(process.channel, Message(Request.SLAB, slab=slab_id, descriptor=file))

    def _start_in_place_of_dead(self, spec: WorkerSpec) -> None:
        self.kill(spec.id, _KILL_WAIT)  # its socket closes some time before it can be collected
        with_signals_held(self._processes[spec.id].release)
        self._slabs[spec.id].reclaim()
        self._launch([spec])

    def _tell(self, worker: int, start: EpochStart) -> None:
        self._poller.send(self._processes[worker].channel, Message(Request.BEGIN, body=pickle.dumps(start)))

    def _send(self, worker: int, message: Message) -> None:
        process = self._processes[worker]
        # A long list would fill the socket, and its rest could be sent only from inside next().
        if len(message.body) > _LONG_TASK and len(process.unanswered) <= _MOST_LONG_TASKS:
            message.body, message.descriptor = b"", _slab_holding(message.body)
        self._poller.send(process.channel, message)

    def _abandon_earlier(self, worker: int) -> None:
        self._processes[worker].board.abandon_before(self._generation)

    def wait(self, seconds: float) -> list[Any]:
        return self._poller.wait(min(seconds, _CHECK_EVERY) if self._lacks_pidfds else seconds)

    def wake(self) -> None:
        self._poller.wake()

    def _receive(self, ready: list[Any]) -> list[Reply]:
        replies = self._poller.collect(ready)
        for process in self._processes if self._lacks_pidfds else ():
            if process.pidfd is None and process.exited():
                replies += self._poller.unwatch(process.channel)
        return replies

    def inspect(self, worker: int) -> WorkerStatus:
        return self._processes[worker].status()

    def stack(self, worker: int, insist: bool) -> str:
        return self._processes[worker].ask_for_stack(insist)

    def exit_of(self, worker: int) -> Exit:
        return self._processes[worker].describe_exit()

    def handles(self) -> list[Any]:
        return [ProcessHandle(process) for process in self._processes]

    def kill(self, worker: int, seconds: float) -> bool:
        self._processes[worker].send_signal(SIGKILL)
        return not wait_for_exit([self._processes[worker]], time.monotonic() + seconds)

    def close(self, wait: bool = True) -> None:
        self._shutdown.run(wait)

    def _stop_reading(self) -> None:
        super()._stop_reading()
        self._poller.stop()

    def _release(self, processes: list[WorkerProcess]) -> None:
        self._poller.close()
        slabs, self._slabs, self._links = self._slabs, [], []
        self._cache.put_back([each for each, process in zip(slabs, processes) if process.exited()])


def _slab_holding(body: bytes) -> Descriptor:
    file = memory_file(b"loaderpool-task")
    file.fix_size(HEADER + len(body))
    memoryview(Slab(file))[:] = body
    return file
