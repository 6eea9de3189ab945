"""The pool of worker processes on this machine."""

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
from loaderpool._native.indices import Indices
from loaderpool._native.links import LONG_TASK, EncodedReply, Link, Links
from loaderpool._native.memory import HEADER, Slab
from loaderpool._native.process import with_signals_held
from loaderpool._options import Options
from loaderpool._protocol import EpochStart, Reply, WorkerSpec
from loaderpool._worker import TensorCopies, frames

from .messages import MessagePool
from .pool import Inbox
from .process import ProcessHandle, WorkerProcess, wait_for_exit
from .shutdown import Shutdown
from .status import Exit, WorkerStatus

BUDGET_PER_WORKER = 64 << 20  # in bytes
MOST_GATHERED = 1024
_MOST_GATHERED_SLABS = 256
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


class ProcessPool(Links, MessagePool):
    """Holds no dataset, so that one which refers to its loader can still be collected.

    The path of every task and reply is in csrc's links.pyx, and all that is rare is here.
    """

    def __init__(self, cache: SlabCache) -> None:
        super().__init__(cache, decode)
        self._cache, self._dead = cache, set()
        self._processes: list[WorkerProcess] = []
        self._slabs: list[WorkerSlabs] = []
        self._shutdown = Shutdown(self._processes, self._stop_reading, self._release)

    @property
    def inbox(self) -> Inbox:
        return self

    def start(self, specs: Sequence[WorkerSpec]) -> None:
        self.budget = specs[0].options.num_workers * BUDGET_PER_WORKER
        # Each batch costs at least this much, which bounds their number and their descriptors.
        self._least_cost = self.budget // MOST_GATHERED
        self._least_slab_cost = self.budget // descriptor_allowance(_MOST_GATHERED_SLABS)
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
                self._shutdown.apart(partial(self._start_process, spec, copies))
                if self.closed:
                    raise RuntimeError("The pool was closed while it started a worker.")

    def _start_process(self, spec: WorkerSpec, copies: TensorCopies) -> None:
        if self.closed:
            return
        process, replaces = WorkerProcess(spec.id, spec.role), spec.id < len(self._processes)
        self._processes[spec.id : spec.id + 1], self._links[spec.id : spec.id + 1] = [process], [process.link]
        process.link.slabs = self._slabs[spec.id]
        process.start(self._context, spec, self._shared_memory, copies, replaces)
        if process.pidfd is None:
            self._longest_wait = _CHECK_EVERY
        for slab_id, (_, file) in self._slabs[spec.id].slabs.items():
            process.channel.send(frames.SLAB, (slab_id,), descriptor=file)

    def _tell(self, worker: int, start: EpochStart) -> None:
        process = self._processes[worker]
        process.channel.send(frames.BEGIN, (), pickle.dumps(start))
        self._watch(process.link, process.pidfd)

    def _abandon_earlier(self, worker: int) -> None:
        self._processes[worker].board.abandon_before(self._generation)

    def _pack(self, indices: Any, link: Link) -> tuple[bytes, int, Descriptor | None]:
        if isinstance(indices, EncodedReply):  # it goes on as its worker packed it
            return indices.message if isinstance(indices.message, bytes) else b"", indices.size, indices.file
        body = indices.data if isinstance(indices, Indices) else encode(indices, "indices").to_bytes()
        size = frames.RAW_INDICES if isinstance(indices, Indices) else len(body)
        # A long list would fill the socket, and its rest could be sent only from inside next().
        if len(body) > LONG_TASK and len(link.unanswered) < _MOST_LONG_TASKS:
            return b"", size, _slab_holding(body)
        return body, size, None

    def _collect_rare(self, replies: list[Reply]) -> None:
        held, self._held = self._held, []
        replies += held
        for process in self._processes:
            if process.pidfd is None and process.exited():
                self._on_exit(process.link, replies)

    def _on_exit(self, link: Link, replies: list[Reply]) -> None:
        if self._unwatch(link, replies):
            self._on_death(link.worker, list(link.unanswered), replies)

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

    def replace(self, spec: WorkerSpec, start: EpochStart) -> None:
        self.kill(spec.id, _KILL_WAIT)  # its socket closes some time before it can be collected
        dead = self._processes[spec.id]
        lost = list(dead.link.unanswered)
        self._unwatch(dead.link, [])
        with_signals_held(dead.release)
        self._slabs[spec.id].reclaim()
        self._launch([spec])
        self._send_again(spec.id, start, lost)

    def close(self, wait: bool = True) -> None:
        self._shutdown.run(wait)

    def _stop_reading(self) -> None:
        self.closed, self._early_replies = True, ()
        self._stop_watching()

    def _release(self, processes: list[WorkerProcess]) -> None:
        self._close_files()
        slabs, self._slabs, self._links = self._slabs, [], []
        for process in processes:
            process.link.slabs = None
        self._cache.put_back([each for each, process in zip(slabs, processes) if process.exited()])


def _slab_holding(message: bytes) -> Descriptor:
    file = memory_file(b"loaderpool-task")
    file.fix_size(HEADER + len(message))
    memoryview(Slab(file))[:] = message
    return file
