"""Putting whole documents into rows: each goes where it leaves the least room."""

from libc.stdint cimport int64_t, uint64_t

import numpy as np

cdef extern from *:
    int lowest_bit "__builtin_ctzll" (uint64_t word)


cdef inline uint64_t from_bit(uint64_t word, int64_t bit) noexcept:
    return word >> (bit & 63) << (bit & 63)


cdef int64_t least_room(const uint64_t[::1] rooms, const uint64_t[::1] words, int64_t needed) except -2:
    """`rooms` has a bit for each room that some row has, and `words` one for each of its words that isn't 0."""
    cdef int64_t word = needed >> 6, group = (word + 1) >> 6
    cdef uint64_t bits = from_bit(rooms[word], needed)
    if not bits:
        bits = from_bit(words[group], word + 1)
        while not bits:
            group += 1
            if group == words.shape[0]:
                return -1
            bits = words[group]
        word = 64 * group + lowest_bit(bits)
        bits = rooms[word]
    return 64 * word + lowest_bit(bits)


def best_fit(const int64_t[::1] lengths, int64_t length):
    """The row of each document, in the order given. Empty ones, which come last, are spread over the rows."""
    result = np.empty(lengths.shape[0], np.int64)
    cdef int64_t[::1] rows = result
    # The rows that have the same room form a stack. Its entries count from 1.
    cdef int64_t[::1] tops = np.zeros(length + 1, np.int64), below = np.empty(lengths.shape[0], np.int64)
    cdef uint64_t[::1] rooms = np.zeros(length // 64 + 1, np.uint64), words = np.zeros(length // 4096 + 2, np.uint64)
    cdef int64_t i, row, room, count = 0
    for i in range(lengths.shape[0]):
        if not 0 <= lengths[i] <= length:
            raise ValueError("a document doesn't fit a row")
        if not lengths[i]:
            rows[i] = i % max(count, 1)
            continue
        room = least_room(rooms, words, lengths[i])
        if room < 0:
            row, room, count = count, length, count + 1
        else:
            row = tops[room] - 1
            tops[room] = below[row]
            if not tops[room]:
                rooms[room >> 6] ^= <uint64_t>1 << (room & 63)
                if not rooms[room >> 6]:
                    words[room >> 12] ^= <uint64_t>1 << (room >> 6 & 63)
        rows[i], room = row, room - lengths[i]
        below[row], tops[room] = tops[room], row + 1
        rooms[room >> 6] |= <uint64_t>1 << (room & 63)
        words[room >> 12] |= <uint64_t>1 << (room >> 6 & 63)
    return result
