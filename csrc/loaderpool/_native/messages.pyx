"""What the training process and a worker send each other. A Channel carries it, and so does Ray's pickle.

| `kind`        | Says                           | Its fields                                                        |
|---------------|--------------------------------|-------------------------------------------------------------------|
| BEGIN         | An epoch starts                | body: the pickled EpochStart                                      |
| SLAB          | Use this earlier worker's slab | slab, descriptor                                                  |
| TASK          | Make a batch                   | generation, number, place, one_by_one, wants_snapshot; size, body |
|               |                                | or descriptor: its indices; notes: the pickled offsets to omit    |
| ABANDON       | Earlier tasks aren't wanted    | generation. Only Ray sends it, for want of the worker's board     |
| BATCH, FAILED | The answer to a TASK           | generation, number, samples, trimmed, the three times; size, body |
| or ENDED      |                                | or slab: the batch or pickled error; notes: the pickled Notes     |
| BROKEN        | The same, if the set-up failed | generation, number; body: the pickled error                       |

`generation` tells one epoch's tasks from another's. `trimmed` says that the worker has given up some slabs.

`size` is that of the encoded indices or batch: 0 if there are none, and up to RAW_INDICES for 64-bit words. Long
indices may lie in the file of `descriptor` instead of `body`. A batch lies in `body` if `slab` is INLINE, and else in
that slab, whose `descriptor` comes along the first time. A SINGLE_USE slab is one that the worker doesn't keep.
"""

cimport cython
from libc.stdint cimport int64_t

# The same numbers, for Python.
Request = type("Request", (), {"BEGIN": BEGIN, "SLAB": SLAB, "TASK": TASK, "ABANDON": ABANDON})
SlabId = type("SlabId", (), {"INLINE": INLINE, "SINGLE_USE": SINGLE_USE})


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Message:
    def __init__(self, int kind, *, int64_t generation=0, int64_t slab=INLINE, body=b"", Descriptor descriptor=None):
        self.kind, self.generation, self.slab = kind, generation, slab
        self.body, self.notes, self.descriptor = body, b"", descriptor

    cpdef Message answer(self, int outcome, bytes body):
        cdef Message answer = new_message(outcome)
        answer.generation, answer.number, answer.body = self.generation, self.number, body
        return answer


cdef Message new_message(int kind):
    cdef Message message = Message.__new__(Message)
    message.kind, message.body, message.notes = kind, b"", b""
    return message
