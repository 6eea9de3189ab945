"""Keys, and the keyed shuffle."""

from libc.stdint cimport uint64_t

from loaderpool._native.indices cimport Indices, new_indices

cdef extern from "keys.h":
    ctypedef struct lp_permutation:
        uint64_t size
    uint64_t lp_derive(uint64_t key, uint64_t word)
    void lp_permutation_init(lp_permutation *permutation, uint64_t key, uint64_t size)
    uint64_t lp_permute(const lp_permutation *permutation, uint64_t place)


def derive(uint64_t key, *words):
    """A 64-bit key made from a key and any number of 64-bit words."""
    for word in words:
        key = lp_derive(key, word)
    return key


cdef class Permutation:
    """A keyed permutation of range(size), in constant memory."""

    cdef lp_permutation state

    def __cinit__(self, uint64_t key, uint64_t size):
        lp_permutation_init(&self.state, key, size)

    def at(self, uint64_t place):
        if place >= self.state.size:
            raise IndexError(place)
        return lp_permute(&self.state, place)

    def between(self, uint64_t start, uint64_t stop):
        cdef uint64_t place
        if stop > self.state.size:
            raise IndexError(stop)
        cdef Indices indices = new_indices(stop - start if start < stop else 0)
        for place in range(start, stop):
            indices.items[place - start] = lp_permute(&self.state, place)
        return indices
