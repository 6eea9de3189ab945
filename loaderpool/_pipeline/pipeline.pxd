# The C types of pipeline.py.

cimport cython

from loaderpool._native.scheduler cimport Scheduler
from loaderpool._native.tasks cimport Reply, Task
from loaderpool._native.totals cimport Totals

cdef int _BATCH, _FAILED, _ENDED
cdef double _LOOK_EVERY
cdef object _NOTHING, pid, run_pending_handlers


@cython.final
cdef class Pipeline:
    cdef readonly object pool
    cdef readonly Scheduler scheduler
    cdef readonly bint mid_step, answered
    cdef public object copies
    cdef public bint is_current
    cdef object __weakref__, _inbox, _order, _epoch, _ended_by, _transfer, _stages, _early, _unwanted
    cdef object _warn_once, _history, _supervisor, _counters, _pid
    cdef object _order_pull, _pool_submit, _order_delivered
    cdef list _latest
    cdef Totals _totals
    cdef Task _due, _failed
    cdef int _makers, _least_depth
    cdef double _slice, _looked
    cdef bint _prefetches, _looks_ahead

    @cython.locals(started=double, is_first=bint)
    cpdef next(self)

    @cython.locals(task=Task)
    cdef Task _advance(self, double now)

    @cython.locals(worker=int, started=double, task=Task)
    cdef _fill(self)

    @cython.locals(seconds=double, counted=double, is_first=bint, task=Task)
    cdef Task _wait(self)
    cdef _wait_for_inbox(self, double seconds)

    @cython.locals(reply=Reply)
    cdef _take_replies(self, ready)

    @cython.locals(reply=Reply)
    cdef _open(self, Task task)

    @cython.locals(task=Task, reply=Reply)
    cpdef hand_over(self)
