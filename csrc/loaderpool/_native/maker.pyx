"""Making a batch from its indices, one sample after another. Whatever is rare goes to a method of the subclass."""

from libc.stdint cimport int64_t

from loaderpool._native.board cimport LP_COLLATE, LP_FETCH, Board, Lane
from loaderpool._native.clock cimport now
from loaderpool._native.indices cimport Indices
from loaderpool._native.tasks cimport Task


cdef class BatchMaker:
    cdef public Board _board
    cdef public Lane _lane
    cdef public object seeder, _collator, _reserve, _samples, _shortcut, _names, _first_batch
    cdef public dict _generators
    cdef public int64_t samples, _number, _place, _loads, _first_number
    cdef public bint _batched, _is_plain, _may_substitute, _names_are_places, _reseeds, _minds_ranks, _replays

    cpdef load_by_shortcut(self, Task task, indices):
        if self._shortcut is None or task.one_by_one or task.omit:
            return None
        cdef double started = now()
        batch = self._shortcut.make(indices, self.note)
        if batch is not None:
            self._names = indices if self._batched else [indices]
            self.samples = len(self._names)
            self._lane.fetching += now() - started
        return batch

    def load(self, Task task not None, indices):
        cdef list listed
        batch = self.load_by_shortcut(task, indices)
        if batch is not None:
            return batch
        self._loads += 1
        if self._loads == 2 and self._replays:
            return self._load_watching_generators(task, indices)
        self._number, self._place = task.number, task.place
        if type(indices) is Indices:
            indices = listed = (<Indices>indices).tolist()
        else:
            listed = [indices] if not self._batched else indices if type(indices) is list else list(indices)
        self._names = range(task.place, task.place + len(listed)) if self._names_are_places else listed
        if self._first_batch is None:
            self._first_number, self._first_batch = task.number, () if self._names_are_places else listed
        if self._minds_ranks:
            return self._load_among_ranks(task, indices, listed)
        if self._is_plain and listed and not (task.one_by_one or task.omit or self._may_substitute):
            return self._make_plainly(listed)
        return self._load_with_care(task, indices, listed)

    cpdef _restart(self):
        if self._reseeds:
            self.seeder.seed(self._number)
        if self._generators:
            self._generators = {}
        self._lane.begin_batch()
        self._board.fields.phase = LP_FETCH

    cpdef _make_plainly(self, list listed):
        self._restart()
        if self._batched:
            builder = self._collator.start(len(listed), self._names)
            self._lane.fetch_run(self._samples, listed, builder.add)
        else:
            single = [self._lane.fetch(self._samples, listed[0], 0)]
            self._board.fields.phase = LP_COLLATE
        self.samples = len(listed)
        if self._lane.slow:
            self._note_slow()
        return builder.result() if self._batched else self._collator.finish(single, False)
