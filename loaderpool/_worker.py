"""A worker's loop: read a task, make the batch, reply."""

import gc
import os
import pickle
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

from loaderpool import _bridge, _codec, _info, _random
from loaderpool._arena import Arena
from loaderpool._errors import add_note
from loaderpool._fetch import Fetcher
from loaderpool._fetch_stream import Feeder, StreamEnded, make_fetcher
from loaderpool._handover import Handover
from loaderpool._native import process
from loaderpool._native.board import Abandoned, Board
from loaderpool._native.channel import Channel, Frame
from loaderpool._native.memory import Slab
from loaderpool._protocol import BATCH, BEGIN, BROKEN, ENDED, FAILED, INLINE, SLAB, TASK, Begin, Kind, Stage
from loaderpool._remote import Packed
from loaderpool._samplers import tell_epoch

_TRIM_HEAP_EVERY_NS = 10 * 10**9
_IDLE, _PICKLE = int(Stage.IDLE), int(Stage.PICKLE)


class Worker:
    _fetcher: Fetcher

    def __init__(self, handover: Handover, board: Board, channel: Channel) -> None:
        self._handover = handover
        self._id = handover.worker
        self._board = board
        self._channel = channel
        self._arena = Arena()
        self._info: _info.WorkerInfo | None = None
        self._seed = 0
        self._started = False
        self._broken: bytes | None = None  # the error that answers every task
        self._heap_trimmed = perf_counter_ns()

    def serve(self) -> None:
        with _bridge.ImportWatch(self._torch_imported):
            while frames := self._channel.receive():
                for frame in frames:
                    if frame.kind == TASK:
                        self._answer(frame)
                    elif frame.kind == BEGIN:
                        self._begin(pickle.loads(frame.body))
                    elif frame.kind == SLAB and frame.descriptor is not None:
                        self._arena.adopt(frame.words[0], frame.descriptor)
                    if self._board.stop and self._started:
                        return

    def _begin(self, begin: Begin) -> None:
        try:
            if not self._started:
                self._start(begin)
            elif self._broken is None and begin.keys is not None:
                self._publish(begin.base_seed)
            if self._broken is None:
                if begin.dataset_epoch is not None:
                    tell_epoch([self._job.dataset], begin.dataset_epoch)
                _random.scope.source = self._fetcher.rng
                keyed_samples = begin.keys is not None and self._job.kind is not Kind.STREAM
                _random.any_thread = None if keyed_samples else self._fetcher.worker_rng
                self._fetcher.begin(begin)
        except (Abandoned, SystemExit):
            raise
        except BaseException as error:
            if hasattr(self, "_fetcher"):
                error = self._fetcher.annotate(error)
            else:
                add_note(
                    error,
                    f"DataLoader worker process {self._id} couldn't unpickle the dataset, collate_fn or "
                    "worker_init_fn. Define them at the top of a module, outside any main guard.",
                )
            self._broken = pickle.dumps(Packed(error))
        self._board.check_owner()
        self._board.stage = _IDLE

    def _start(self, begin: Begin) -> None:
        """In torch's order: seeds, worker info, worker_init_fn."""
        self._started = True
        self._job = job = self._handover.open_job()
        gc.freeze()
        self._board.stage = Stage.INIT
        self._arena.spare = job.prefetch_factor + 2
        self._fetcher = make_fetcher(job, self._id, self._board, self._arena.reserve)
        self._fetcher.key_worker(begin, for_init=True)
        _random.scope.source = _random.any_thread = self._fetcher.worker_rng
        if torch := _bridge.load() if job.for_torch else _bridge.hooks():
            torch.enter_worker(like_stock=begin.keys is None)
        _random.seed_worker(begin.base_seed, self._id)
        _info.forget_asked()
        self._publish(begin.base_seed)
        if self._info is not None and job.worker_init_fn is not None:
            job.worker_init_fn(self._id)
        if not any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ):
            process.keep_heap()

    def _publish(self, base_seed: int) -> None:
        job, self._seed = self._job, base_seed + self._id
        # The feeder is no worker: a source that split itself among workers would lose most of its items.
        if not isinstance(self._fetcher, Feeder):
            self._info = _info.WorkerInfo(self._id, job.num_workers, self._seed, job.dataset)
        _info.publish(self._info, watch_torch=job.kind is Kind.STREAM and not job.for_torch)

    def _torch_imported(self) -> None:
        if not hasattr(self, "_fetcher"):  # unpickling the job imported it, and `_start` will see it
            return
        torch = _bridge.load()
        torch.enter_worker(like_stock=False)
        torch.seed_worker(self._seed)
        self._publish(self._seed - self._id)
        self._fetcher.seed_torch()

    def _answer(self, frame: Frame) -> None:
        generation, number, place, probe, size = frame.words
        started = perf_counter_ns()
        kind, slab, samples, file, notes = BATCH, INLINE, 0, None, b""
        if self._broken is not None:
            self._channel.send(BROKEN, (generation, number, INLINE, 0, 0, 0, False), self._broken)
            return
        fetcher = self._fetcher
        try:
            self._board.start_task(generation, number)
            omit = pickle.loads(frame.notes) if frame.notes else ()
            batch = fetcher.load(number, place, _read_keys(frame, size), omit, bool(probe))
            self._board.check_owner()
            self._board.stage = _PICKLE
            if fetcher.notes is not None:
                skipped: Any = {offset: Packed(error) for offset, error in fetcher.notes.skipped.items()}
                notes = pickle.dumps(replace(fetcher.notes, skipped=skipped) if skipped else fetcher.notes)
            slab, size, body, file = self._arena.pack(_codec.encode(batch))
            samples = fetcher.samples
            del batch
        except StreamEnded:
            kind, body = ENDED, b""
        except Abandoned:
            self._arena.cancel()
            self._board.stage = _IDLE
            return
        except SystemExit:
            raise
        except BaseException as error:
            self._board.check_owner()
            kind, body, notes = FAILED, pickle.dumps(Packed(fetcher.annotate(error))), b""
        if kind != BATCH:
            self._arena.cancel()
        trimmed = self._arena.tick()
        now = perf_counter_ns()
        self._channel.send(kind, (generation, number, slab, size, samples, now - started, trimmed), body, notes, file)
        self._board.stage = _IDLE
        if slab < INLINE or now - self._heap_trimmed > _TRIM_HEAP_EVERY_NS:
            self._heap_trimmed = now
            process.trim_heap()


def _read_keys(frame: Frame, size: int) -> Any:
    if frame.descriptor is not None:  # a Feed's items, still in the feeder's slab
        slab = Slab(frame.descriptor)
        frame.descriptor.close()
        return _codec.decode(slab, size)
    return _codec.decode(frame.body, size) if size else pickle.loads(frame.body)
