"""The path of every batch through a worker process. Whatever is rare goes to a method of the subclass."""

from libc.stdint cimport int64_t

from loaderpool._native.board cimport LP_IDLE, LP_PICKLE, Board
from loaderpool._native.clock cimport now_ns
from loaderpool._native.indices cimport Indices
from loaderpool._native.outline cimport outline
from loaderpool._native.tasks cimport BATCH, INLINE, RAW_INDICES, Task

import pickle

from loaderpool._native.board import Abandoned


cdef class Answerer:
    cdef public Board _board
    cdef public object _channel, _slabs, _fetcher
    cdef public int64_t _next_cleanup
    cdef int64_t sending

    def _answer(self, frame):
        cdef int64_t generation, size, samples = 0, slab = INLINE, started = now_ns(), loaded = 0
        cdef int outcome = BATCH
        cdef Task task = Task.__new__(Task, 0)
        generation, task.number, task.place, task.one_by_one, task.wants_snapshot, size = frame.words
        task.omit = pickle.loads(frame.notes) if frame.notes else None
        fetcher, file, descriptor = self._fetcher, None, frame.descriptor
        try:
            self._board.start_task(generation, task.number)
            if size == RAW_INDICES and descriptor is None:
                batch = fetcher.load(task, Indices.__new__(Indices, frame.body))
            else:
                batch = fetcher.load(task, self._unpack(frame, size) if size else None)
            self._board.check_owner()
            self._board.fields.phase, loaded = LP_PICKLE, now_ns()
            slab, size, body, file = self._slabs.pack(outline(batch) or self._encode(batch))
            samples, batch = fetcher.samples, None
        except Abandoned:
            self._slabs.cancel()
            fetcher.take_fetch_ns()
            fetcher.notes, self._board.fields.phase = None, LP_IDLE
            return
        except BaseException as error:
            (outcome, body), loaded = self._on_error(error), now_ns()
            self._slabs.cancel()
        cdef bint cleans_up = loaded > self._next_cleanup or slab < INLINE
        if cleans_up:
            self._before_cleanup()
        notes = b"" if fetcher.notes is None else self._pack_notes()
        trimmed, fetching = self._slabs.tick(), min(fetcher.take_fetch_ns(), loaded - started)
        cdef int64_t packed = now_ns()
        times = packed - started + self.sending, fetching, loaded - started
        words = generation, task.number, slab, size, samples, trimmed, times[0], times[1], times[2]
        self._channel.send(outcome, words, body, notes, file)
        self._board.fields.phase, self.sending = LP_IDLE, now_ns() - packed
        if cleans_up:
            self._do_cleanup(slab < INLINE)
