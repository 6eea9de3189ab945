"""The kinds of frame on a worker's socket, with their words."""

from typing import Final

BEGIN: Final = 1  # none; the body is a pickled EpochStart
SLAB: Final = 2  # slab id; with its descriptor
# Generation, number, place, one by one, wants a snapshot, and the size of the indices' message, which is 0 if there
# are none. With a descriptor, the message is in that slab.
TASK: Final = 3
RAW_INDICES: Final = -1  # in place of a size: the message is just 64-bit integers
# From a worker, the kind is an Outcome. Generation, number, slab id, size, samples, whether slabs were given up, and
# the nanoseconds that it was busy, fetching, and fetching or collating.
