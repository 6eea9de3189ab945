"""A worker process's loop. The path of every batch is in csrc's answer.pyx, and all that is rare is here."""

import gc
import os
import pickle
import time
from dataclasses import replace
from typing import Any

from loaderpool._batch import INLINE, PackedError, SlabAllocator, decode, encode
from loaderpool._compat import frameworks
from loaderpool._errors import add_note
from loaderpool._native import process
from loaderpool._native.answer import Answerer
from loaderpool._native.board import Abandoned, Board
from loaderpool._native.channel import Channel, Frame
from loaderpool._native.indices import Indices
from loaderpool._native.memory import Slab
from loaderpool._protocol import EpochStart, Outcome, Phase, worker_info
from loaderpool._random import generators

from .fetcher import Fetcher
from .frames import BEGIN, RAW_INDICES, SLAB, TASK
from .handover import Handover
from .review import Reviewer, inherit
from .roles import make_fetcher
from .settings import apply_to_framework
from .stream import StreamEnded

_CLEANUP_EVERY_NS = 10**8
_TRIM_HEAP_EVERY_NS = 10 * 10**9
# Seconds without a task after which the heap goes back to the system, and further ones after which the slabs do.
_HEAP_IDLE, _SLAB_IDLE = 2.0, 8.0


class Worker(Answerer):
    _fetcher: Fetcher | None

    def __init__(self, handover: Handover, board: Board, channel: Channel) -> None:
        self._handover = handover
        self._board = board
        self._channel = channel
        self._slabs = SlabAllocator()
        self._other_threads = 0.0
        self._started = False
        self._broken: bytes | None = None  # the error that answers every task
        self._heap_trimmed = time.monotonic_ns()

    def serve(self) -> None:
        frameworks.watch_import(self._framework_imported)
        while frames := self._receive():
            for frame in frames:
                if frame.kind == TASK:
                    self._answer(frame) if self._broken is None else self._refuse(frame)
                elif frame.kind == BEGIN:
                    self._begin(pickle.loads(frame.body))
                elif frame.kind == SLAB and frame.descriptor is not None:
                    self._slabs.adopt(frame.words[0], frame.descriptor)
                if self._board.stop and self._started:
                    return

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()

    def _receive(self) -> list[Frame]:
        for seconds, give_back in (_HEAP_IDLE, process.trim_heap), (_SLAB_IDLE, self._slabs.rest):
            if (frames := self._channel.receive(seconds=seconds)) or self._channel.ended:
                return frames
            give_back()
        return self._channel.receive()

    def _begin(self, start: EpochStart) -> None:
        self._seeds = start.seeds
        try:
            if not self._started:
                self._start(start)
            elif self._broken is None and start.seeds.repeatable:
                self._publish()
            if self._broken is None:
                self._prepare(self._own_fetcher, start)
        except (Abandoned, SystemExit):
            raise
        except BaseException as error:
            if self._fetcher is not None:
                self._fetcher.annotate(error)
            elif not hasattr(error, "__notes__"):
                add_note(
                    error,
                    f"DataLoader worker process {self._handover.worker} couldn't unpickle the dataset, collate_fn or "
                    "worker_init_fn. Define them outside any main guard.",
                )
            self._broken = pickle.dumps(PackedError(error))
        self._board.check_owner()
        self._board.phase = Phase.IDLE

    def _prepare(self, fetcher: Fetcher, start: EpochStart) -> None:
        self._fetcher, fetcher.notes = fetcher, None
        if start.differences is not None:
            self._fetcher = Reviewer(fetcher, start.differences)
        elif start.legacy is not None:
            inherit(fetcher, start.legacy)
        else:
            if start.dataset_epoch is not None:
                with fetcher.being_told_the_epoch():
                    self._spec.dataset.set_epoch(start.dataset_epoch)
            generators.scope.source, generators.any_thread = fetcher.rng, fetcher.worker_rng
            fetcher.begin(start)
            generators.any_thread = fetcher.rng_for_other_threads()

    def _start(self, start: EpochStart) -> None:
        """In torch's order: seeds, worker info, worker_init_fn."""
        self._started = True
        self._spec = spec = self._handover.open_spec()
        gc.freeze()
        self._board.phase = Phase.INIT
        self._slabs.spare = spec.options.prefetch + 2
        if spec.needs_framework:
            frameworks.load_framework()
        self._fetcher = self._own_fetcher = fetcher = make_fetcher(spec, self._board, self._slabs.reserve)
        fetcher.key_worker(self._seeds.base, for_init=True)
        generators.scope.source = generators.any_thread = fetcher.worker_rng
        self._seeds.seed_worker(spec.id)
        worker_info.asked = False
        self._enter_framework()
        with fetcher.being_initialised(start):
            if fetcher.is_worker and spec.options.worker_init_fn is not None:
                spec.options.worker_init_fn(spec.id)
        if not any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ):
            process.keep_heap()
        self._other_threads = time.process_time() - time.thread_time()

    def _enter_framework(self) -> None:
        seed = self._seeds.base + self._spec.id
        frameworks.framework().enter_worker(seed, self._seeds.repeatable, self._handover.shared_memory)
        self._publish()

    def _publish(self) -> None:
        spec, fetcher = self._spec, self._own_fetcher
        info = worker_info.WorkerInfo(spec.id, spec.options.num_workers, self._seeds.base + spec.id, spec.dataset)
        worker_info.publish(info if fetcher.is_worker else None, fetcher.must_split)

    def _framework_imported(self) -> None:
        apply_to_framework()
        if self._fetcher is not None:  # or else unpickling the spec imported it, and `_start` will see it
            self._enter_framework()
            self._fetcher.seed_framework()

    def _refuse(self, frame: Frame) -> None:
        self._channel.send(Outcome.BROKEN, (*frame.words[:2], INLINE, 0, 0, 0, 0, 0, 0), self._broken or b"")

    _encode = staticmethod(encode)

    def _unpack(self, frame: Frame, size: int) -> Any:
        message: bytes | Slab = frame.body
        if frame.descriptor is not None:
            message = Slab(frame.descriptor)
            frame.descriptor.close()
        return Indices(bytes(memoryview(message))) if size == RAW_INDICES else decode(message, size)

    def _on_error(self, error: BaseException) -> tuple[int, bytes]:
        if isinstance(error, SystemExit) or self._fetcher is None:
            raise error
        self._board.check_owner()
        if isinstance(error, StreamEnded):
            return Outcome.ENDED, b""
        return Outcome.FAILED, pickle.dumps(PackedError(self._fetcher.annotate(error)))

    def _pack_notes(self) -> bytes:
        assert self._fetcher is not None and self._fetcher.notes is not None
        notes, self._fetcher.notes = self._fetcher.notes, None
        skipped: Any = {offset: PackedError(error) for offset, error in notes.skipped.items()}
        return pickle.dumps(replace(notes, skipped=skipped) if skipped else notes)

    def _before_cleanup(self) -> None:
        before, self._other_threads = self._other_threads, time.process_time() - time.thread_time()
        if self._fetcher is not None and self._other_threads - before > 0.001:
            self._fetcher.note().other_threads = self._other_threads - before

    def _do_cleanup(self, after_outsize_batch: bool) -> None:
        now = time.monotonic_ns()
        self._next_cleanup = now + _CLEANUP_EVERY_NS
        if after_outsize_batch or now - self._heap_trimmed > _TRIM_HEAP_EVERY_NS:
            self._heap_trimmed = now
            process.trim_heap()
