# The C types of indexed.py.

from libc.stdint cimport int64_t

from loaderpool._native.tasks cimport Task
from loaderpool._worker.fetcher cimport Fetcher

cdef int COLLATE, FETCH
cdef object Indices, perf_counter

cdef class IndexedFetcher(Fetcher):
    cdef object _dataset, _samples, _getitems, _tried, _threads, _reseeder, _reuses, _first_batch
    cdef dict _generators
    cdef int64_t _number, _place, _loads, _first_number
    cdef bint _batched, _is_plain, _has_parts, _may_skip, _by_place, _reseeds, _minds_ranks, _replays

    cdef _load_samples(self, Task task, indices)
    cdef _try_shortcut(self, Task task, indices)
    cdef _make_plainly(self, list listed)
    cdef _restart(self)
