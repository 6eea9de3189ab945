"""The path of every batch through the training process. Whatever is rare goes to a method of the subclass."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EBADF
from libc.stdint cimport int64_t

from loaderpool._native.clock cimport now
from loaderpool._native.handlers cimport note_usual_handlers
from loaderpool._native.memory cimport own_pid
from loaderpool._native.scheduler cimport Scheduler
from loaderpool._native.tasks cimport BATCH, ENDED, FAILED, Reply, Task

END = object()

# Even with batches in hand, look this often for deaths and for workers that have run out of tasks.
cdef double LOOK_EVERY = 0.001
cdef list NOTHING = []


cdef class Totals:
    cdef public int64_t batches, samples, fetch_ns, load_ns
    cdef public double started, waited, first_wait, sampling
    cdef public list busy_ns

    cdef add_time(self, Reply reply):
        """Of work that was under way as the epoch began, only the part since then counts."""
        cdef double room = (now() - self.started) * 1e9 - <int64_t>self.busy_ns[reply.worker]
        cdef double share = max(0.0, min(1.0, room / reply.busy_ns))
        self.busy_ns[reply.worker] += <int64_t>(share * reply.busy_ns)
        self.fetch_ns += <int64_t>(share * reply.fetch_ns)
        self.load_ns += <int64_t>(share * reply.load_ns)


cdef class Flow:
    cdef public object pool, _inbox, _order, _ended_by, _epoch, _transfer
    cdef public list _latest
    cdef public Scheduler _scheduler
    cdef public Totals _counters
    cdef public Task _due, _failed
    cdef public int _makers, _pid, _least_depth
    cdef public double _slice, _looked
    cdef public bint mid_step, answered, leads, _prefetches, _looks_ahead

    cpdef next(self):
        cdef double started = now()
        cdef bint first = not self.answered
        try:
            if self._ended_by is END:
                return END
            if self._ended_by is not None or self.mid_step or self.pool.closed:
                raise self.refusal()
            self.mid_step = True
            if self._due is None and not self.advance(started):
                return END
            return self.open_due()
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            if self._counters is not None:
                self._counters.waited += now() - started
                if first:
                    self._counters.first_wait = self._counters.waited

    def preview(self, is_enough, is_last=None, double patience=0):
        cdef list tasks = []
        cdef double started = now(), deadline = 0
        try:
            self.mid_step = True
            self._fill()
            self.absorb(NOTHING)
            while self._scheduler.undelivered and not is_enough(tasks):
                task = self._scheduler.pop()
                if task is not None or not deadline:
                    task = task or self.wait()
                    tasks.append(task)
                    if is_last is not None and is_last(task):
                        self._scheduler.rest(task.worker)
                    self._fill()
                    deadline = patience and now() + max(patience, now() - started)
                elif now() < deadline:
                    self.absorb(self.wait_for_inbox(self._slice))
                else:
                    break
            self.mid_step = False
            return tasks
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self._scheduler.put_back(tasks)
            self._counters.waited += now() - started

    cdef open_due(self):
        cdef Task task = self._due
        cdef Reply reply = task.reply
        self.mid_step = False  # unpickling can be long, and can be done again
        try:
            if self._transfer is None or reply.outcome != BATCH:
                value = reply.open()
            else:
                value = self._transfer.deliver(reply, self._scheduler.following())
        except Exception as error:
            value = self._on_unreadable(reply, error)
        self.answered = True
        if reply.outcome != BATCH:
            # It counts as delivered only if the loop goes on, so a state saved on the way out retries it.
            self._due, self._failed, reply.value = None, task, None
            self._on_failed(task, value)
            raise value
        return value

    cdef hand_over(self):
        """Counts the due batch as delivered. No Python code may run after that, until the loop has the batch.

        So a signal handler that takes a state, or raises, never sees a position that is past a batch the loop lacks.
        """
        PyErr_CheckSignals()
        cdef Task task = self._due
        if task is None:  # it has been closed meanwhile
            raise self.refusal()
        cdef Reply reply = task.reply
        self.mid_step = True
        try:
            self._order.delivered(task, reply.notes)
        except BaseException as error:
            self._on_error(error)
            raise
        self._due, reply.value = None, None
        self._counters.batches += 1
        self._counters.samples += reply.samples
        self._latest[0], self._latest[1] = self._epoch, task
        if isinstance(task.indices, Reply):  # a Feed's items, which would hold their shared memory
            task.indices = None
        self.mid_step = False

    cdef bint advance(self, double time) except -1:
        """Makes the next finished task due, and sends others in its place. False at the epoch's end."""
        cdef Task task
        if self._failed is not None:
            self._order.delivered(self._failed, self._failed.reply.notes)
            self._failed = None
        if not self._prefetches:
            self._fill()
            self.absorb(NOTHING)
        elif time - self._looked > LOOK_EVERY:
            self._looked = time
            self.absorb(self._inbox.wait(0))
        while True:
            task = self._scheduler.pop()
            if task is None:
                task = self.wait()
            if task is None:
                self._finish()
                return False
            if task.reply.outcome != ENDED:
                break
            self._order.ended(task, task.reply.notes)
        if self._prefetches:
            self._fill()
        if task.reply.notes is not None or task.omit is not None:
            self._read_notes(task, task.reply)
        self._due = task
        return True

    cpdef _fill(self):
        if self._least_depth:
            self._scheduler.set_depth(self._least_depth + self.pool.extra_tasks)
        cdef int worker = self._scheduler.pick()
        cdef double started
        while worker >= 0:
            started = now()
            task = self._order.pull()
            self._counters.sampling += now() - started
            if task is None:
                if self._looks_ahead and self._order.exhausted:
                    self._looks_ahead = False
                    self._on_all_sent()
                return
            self._scheduler.add(task, worker)
            self.pool.submit(worker, task)
            worker = self._scheduler.pick()

    cdef wait_for_inbox(self, double seconds):
        self.mid_step = False
        try:
            ready = self._inbox.wait(seconds)
        except OSError as error:  # ours, or one that a signal handler raised
            self.mid_step = error.errno == EBADF
            raise
        self.mid_step = True
        return ready

    cdef Task wait(self):
        cdef double seconds = self._slice, counted = now()
        cdef bint first = True
        while True:
            self._scheduler.widen_window()
            self._fill()
            if not self._scheduler.undelivered and self._order.exhausted:
                return None
            self.absorb(self.wait_for_inbox(seconds))
            self._looked = now()
            task = self._scheduler.pop()
            if task is not None:
                return task
            if self._looked - counted >= seconds:
                seconds, first = self._on_slow(self._looked - counted, first), False
                counted = now()

    cdef absorb(self, ready):
        cdef Reply reply
        if self.pool.closed:  # a stream that was closed under its reader seems to have ended
            raise self.refusal()
        for reply in self._inbox.collect(ready):
            if reply.worker >= self._makers or reply.outcome not in (BATCH, FAILED, ENDED):
                self._on_other(reply)
                continue
            if reply.outcome == ENDED:
                self._scheduler.retire(reply.worker)
            if reply.busy_ns:
                self._counters.add_time(reply)
            self._scheduler.finish(reply)


@cython.auto_pickle(False)
cdef class Stepper:
    cdef public Flow _pipeline
    cdef public object _lock, _is_watched
    cdef public bint _unread

    @cython.nonecheck(True)
    def __next__(self):
        cdef Flow flow = self._pipeline
        if flow is not None and flow._pid != own_pid():
            self._check_usable()
        note_usual_handlers()
        with self._lock:
            try:
                if self._pipeline is None:
                    self._go_on_alone()
                batch = self._prepare_watched() if self._is_watched and self._is_watched() else self._prepare()
            except StopIteration as stop:
                raise self._unmask(stop) from stop
            if batch is END:
                self._on_end()
                raise StopIteration
            if not self._pipeline.leads:
                self._take_the_lead()
            self._pipeline.hand_over()
            return batch

    cpdef _prepare(self):
        return self._first(self._pipeline) if self._unread else self._pipeline.next()
