"""A worker process's loop: it sets up each epoch, and answers each task."""

import gc
import os
import pickle
import time
from dataclasses import replace
from typing import Any

from loaderpool._batch import PackedError, SlabAllocator, decode, encode
from loaderpool._compat import framework, load_framework, watch_import
from loaderpool._datasets import as_mix, tell_dataset
from loaderpool._errors import add_note
from loaderpool._native import process
from loaderpool._native.board import Abandoned, Board
from loaderpool._native.channel import Channel
from loaderpool._native.runner import TaskRunner
from loaderpool._protocol import EpochStart, Message, Notes, Outcome, Phase, Request, SlabId, worker_info
from loaderpool._random import generators

from .fetcher import Fetcher
from .handover import Handover
from .review import ChangeChecker, load_rng
from .roles import make_fetcher
from .settings import apply_to_framework
from .stream import StreamEnded

_CLEANUP_EVERY, _TRIM_HEAP_EVERY = 0.1, 10.0  # seconds
# Seconds without a task after which the heap goes back to the system, and further ones after which the slabs do.
_HEAP_IDLE, _SLAB_IDLE = 2.0, 8.0


class Worker:
    def __init__(self, handover: Handover, board: Board, channel: Channel) -> None:
        self._handover = handover
        self._board = board
        self._channel = channel
        self._slabs = SlabAllocator()
        self._runner = TaskRunner(board, channel, self._slabs, encode, decode)
        self._fetcher: Fetcher | None = None
        self._other_threads = 0.0
        self._started = False
        self._broken: bytes | None = None  # the error that answers every task
        self._next_cleanup, self._heap_trimmed = 0.0, time.monotonic()

    def serve(self) -> None:
        watch_import(self._framework_imported)
        while messages := self._receive():
            for message in messages:
                if message.kind == Request.TASK:
                    self._answer(message)
                elif message.kind == Request.BEGIN:
                    self._begin(pickle.loads(message.body))
                elif message.kind == Request.SLAB and message.descriptor is not None:
                    self._slabs.adopt(message.slab, message.descriptor)
                if self._board.stop and self._started:
                    return

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()

    def _receive(self) -> list[Message]:
        for seconds, give_back in (_HEAP_IDLE, process.trim_heap), (_SLAB_IDLE, self._slabs.rest):
            if (messages := self._channel.receive(seconds=seconds)) or self._channel.ended:
                return messages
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
        self._board.enter(Phase.IDLE)

    def _prepare(self, fetcher: Fetcher, start: EpochStart) -> None:
        self._fetcher, fetcher.notes = fetcher, None
        if start.differences is not None:
            self._fetcher = ChangeChecker(fetcher, start.differences)
        elif start.handoff is not None:
            load_rng(fetcher, start.handoff)
        else:
            if (epoch := start.epoch if as_mix(self._spec.dataset) else start.dataset_epoch) is not None:
                with fetcher.around_set_epoch():
                    tell_dataset(self._spec.dataset, epoch)
            generators.scope.source, generators.any_thread = fetcher.rng, fetcher.worker_rng
            type(generators.scope).fetcher = generators.scope.fetcher = fetcher
            fetcher.begin(start)
            generators.any_thread = fetcher.rng_for_other_threads()

    def _start(self, start: EpochStart) -> None:
        """In torch's order: seeds, worker info, worker_init_fn."""
        self._started = True
        self._spec = spec = self._handover.open_spec()
        gc.freeze()
        self._board.enter(Phase.INIT)
        self._slabs.spare = spec.options.prefetch + 2
        if spec.needs_framework:
            load_framework()
        self._fetcher = self._own_fetcher = fetcher = make_fetcher(spec, self._board, self._slabs.reserve)
        fetcher.key_worker(self._seeds.base, for_init=True)
        generators.scope.source = generators.any_thread = fetcher.worker_rng
        self._seeds.seed_worker(spec.id)
        worker_info.asked = False
        self._enter_framework()
        with fetcher.around_worker_init(start):
            if fetcher.is_worker and spec.options.worker_init_fn is not None:
                spec.options.worker_init_fn(spec.id)
        if not any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ):
            process.keep_heap()
        self._other_threads = time.process_time() - time.thread_time()

    def _enter_framework(self) -> None:
        seed = self._seeds.base + self._spec.id
        framework().enter_worker(seed, self._seeds.repeatable, self._handover.shared_memory)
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

    def _answer(self, request: Message) -> None:
        fetcher, runner = self._fetcher, self._runner
        if self._broken is not None or fetcher is None:
            return self._channel.send(request.answer(Outcome.BROKEN, self._broken or b""))
        try:
            answer = runner.make(request, fetcher)
        except Abandoned:
            runner.give_up()
            fetcher.take_fetch_ns()
            fetcher.notes = None
            self._board.enter(Phase.IDLE)
            return
        except BaseException as error:
            answer = request.answer(*self._pack_error(error, fetcher))
            runner.give_up()
        is_outsize = answer.slab == SlabId.SINGLE_USE
        if cleans_up := is_outsize or time.monotonic() > self._next_cleanup:
            self._note_other_threads(fetcher)
        if fetcher.notes is not None:
            answer.notes, fetcher.notes = _pack_notes(fetcher.notes), None
        runner.send(answer, fetcher.take_fetch_ns())
        if cleans_up:
            self._clean_up(is_outsize)

    def _pack_error(self, error: BaseException, fetcher: Fetcher) -> tuple[int, bytes]:
        if isinstance(error, SystemExit):
            raise error
        self._board.check_owner()
        if isinstance(error, StreamEnded):
            return Outcome.ENDED, b""
        return Outcome.FAILED, pickle.dumps(PackedError(fetcher.annotate(error)))

    def _note_other_threads(self, fetcher: Fetcher) -> None:
        before, self._other_threads = self._other_threads, time.process_time() - time.thread_time()
        if self._other_threads - before > 0.001:
            fetcher.note().other_threads = self._other_threads - before

    def _clean_up(self, after_outsize_batch: bool) -> None:
        now = time.monotonic()
        self._next_cleanup = now + _CLEANUP_EVERY
        if after_outsize_batch or now - self._heap_trimmed > _TRIM_HEAP_EVERY:
            self._heap_trimmed = now
            process.trim_heap()


def _pack_notes(notes: Notes) -> bytes:
    skipped: Any = {offset: PackedError(error) for offset, error in notes.skipped.items()}
    return pickle.dumps(replace(notes, skipped=skipped) if skipped else notes)
