# The C types of fetcher.py.

from libc.stdint cimport int64_t

from loaderpool._native.board cimport Board, Lane

cdef class Fetcher:
    cdef readonly Board board
    cdef readonly Lane lane
    cdef readonly object spec, reserve, seeds, options, collator, worker_key
    cdef public object names, seeder, notes, shortcut
    cdef public int64_t samples, passes, epoch
    cdef object __weakref__, _worker_rng, _slowest
