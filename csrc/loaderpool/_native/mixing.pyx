"""Which sample of which source a mixture's draw is, from the draw's number alone.

The sources that have a weight are split in two halves. Of a phase's first n draws, round(n * the left half's share)
fall on the left, and so on down that tree. What a seed gives is a promise: never change this arithmetic.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

import numpy as np

cdef extern from "keys.h":
    ctypedef struct lp_permutation:
        uint64_t size
    uint64_t lp_derive(uint64_t key, uint64_t word)
    void lp_permutation_init(lp_permutation *permutation, uint64_t key, uint64_t size)
    uint64_t lp_permute(const lp_permutation *permutation, uint64_t place)

cdef extern from *:
    ctypedef uint64_t wide "unsigned __int128"

cdef struct Lap:
    int64_t number
    lp_permutation order


@cython.cdivision(True)
cdef inline int64_t share_of(int64_t draws, int64_t part, int64_t whole) noexcept:
    return <int64_t>((2 * <wide>draws * <wide>part + <wide>whole) / (2 * <wide>whole))


@cython.final
cdef class Phase:
    """`weights` are whole numbers whose sum fits 63 bits. `before` has each source's draws in earlier phases."""

    cdef readonly int64_t first
    cdef const int64_t[::1] sources, sums, before

    def __cinit__(self, int64_t first, weights, before):
        weights = np.array(weights, np.int64)
        sources = np.flatnonzero(weights)
        sums = np.cumsum(np.append(0, weights[sources]))
        if not len(sources) or len(before) != len(weights) or weights.min() < 0 or sums.min() < 0:
            raise ValueError("a phase needs a weight and a count for each source")
        self.first, self.sources, self.sums, self.before = first, sources, sums, np.array(before, np.int64)

    def counts(self, int64_t draws):
        """How many of the mixture's first `draws` each source has had, if this phase lasts until then."""
        counts = np.array(self.before)
        self.add_counts(counts, draws - self.first, 0, self.sources.shape[0])
        return counts.tolist()

    cdef int add_counts(self, int64_t[::1] counts, int64_t draws, Py_ssize_t low, Py_ssize_t high) except -1:
        if high - low == 1:
            counts[self.sources[low]] += draws
            return 0
        cdef Py_ssize_t middle = (low + high) // 2
        cdef int64_t left = share_of(draws, self.sums[middle] - self.sums[low], self.sums[high] - self.sums[low])
        self.add_counts(counts, left, low, middle)
        return self.add_counts(counts, draws - left, middle, high)

    cdef Py_ssize_t source_of(self, int64_t *draw) except -1:
        """Turns the mixture's draw into that source's."""
        cdef Py_ssize_t middle, low = 0, high = self.sources.shape[0]
        cdef int64_t part, whole, left, number = draw[0] - self.first
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = self.sums[middle] - self.sums[low], self.sums[high] - self.sums[low]
            left = share_of(number, part, whole)
            if share_of(number + 1, part, whole) > left:
                number, high = left, middle
            else:
                number, low = number - left, middle
        draw[0] = self.before[self.sources[low]] + number
        return self.sources[low]


@cython.final
cdef class Schedule:
    """`phases` has each one's first draw and weights, in order. A source of length 0 orders its draws itself."""

    cdef list phases
    cdef const int64_t[::1] lengths
    cdef uint64_t key
    cdef tuple arguments
    cdef Lap *laps  # each source's latest, since a short one's order is a table that takes time to make

    def __cinit__(self, phases, lengths, uint64_t key):
        self.lengths, self.key, self.arguments = np.array(lengths, np.int64), key, (phases, lengths, key)
        self.phases = []
        for first, weights in phases:
            before = self.phases[-1].counts(first) if self.phases else [0] * len(lengths)
            self.phases.append(Phase(first, weights, before))
        self.laps = <Lap *>calloc(len(lengths), sizeof(Lap))
        if self.laps == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.laps)

    def __reduce__(self):
        return Schedule, self.arguments

    cdef Phase phase_of(self, int64_t draw):
        cdef Py_ssize_t middle, low = 0, high = len(self.phases)
        if draw < 0:
            raise IndexError(draw)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if (<Phase>self.phases[middle]).first <= draw else (low, middle)
        return self.phases[low]

    def counts(self, int64_t draws):
        """How many of the first `draws` each source has."""
        return self.phase_of(draws).counts(draws)

    cdef Py_ssize_t find(self, int64_t *draw) except -1:
        cdef Py_ssize_t source = self.phase_of(draw[0]).source_of(draw)
        cdef int64_t length = self.lengths[source]
        cdef Lap *lap = self.laps + source
        if length > 0:
            if not lap.order.size or lap.number != draw[0] // length:
                lap.number = draw[0] // length
                lp_permutation_init(&lap.order, lp_derive(lp_derive(self.key, source), lap.number), length)
            draw[0] = lp_permute(&lap.order, draw[0] % length)
        return source

    def at(self, int64_t draw):
        """The source, and the index in it."""
        cdef Py_ssize_t source = self.find(&draw)
        return source, draw

    def route(self, int64_t[::1] draws, int64_t first):
        """Turns each draw, counted from `first`, into its index. Returns their sources."""
        cdef Py_ssize_t i
        result = np.empty(draws.shape[0], np.int64)
        cdef int64_t[::1] sources = result
        for i in range(draws.shape[0]):
            draws[i] += first
            sources[i] = self.find(&draws[i])
        return result
