"""Keys, the keyed shuffle, and numbers for epochs."""

from cpython.long cimport PyLong_FromLong
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from loaderpool._native.indices cimport Indices, new_indices

cdef extern from "keys.h":
    ctypedef struct lp_permutation:
        uint64_t size
    uint64_t lp_derive(uint64_t key, uint64_t word)
    void lp_permutation_init(lp_permutation *permutation, uint64_t key, uint64_t size)
    uint64_t lp_permute(const lp_permutation *permutation, uint64_t place)

cdef enum:
    ONE_DIGIT = 32767  # in any build of CPython, and far above the ints that it shares


def derive(uint64_t key, *words):
    for word in words:
        key = lp_derive(key, word)
    return key


cdef class Permutation:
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


class _Unshared(int):
    __slots__ = ()


def distinct(value):
    if not (-ONE_DIGIT < value < ONE_DIGIT and value is PyLong_FromLong(value)):
        return value
    # CPython shares one object for each small int, and offers no way to a second. So a fresh int gets the digit and
    # sign of a subclass's instance. The shared object's own would include a mark that it is never freed.
    fresh, model = PyLong_FromLong(ONE_DIGIT), _Unshared(value)
    cdef size_t head = sizeof(PyObject), size = int.__basicsize__ + int.__itemsize__
    memcpy(<char *><void *>fresh + head, <char *><void *>model + head, size - head)
    return fresh
