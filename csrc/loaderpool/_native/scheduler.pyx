"""Decides which worker makes a batch, and which batch is delivered next. It does no I/O."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from loaderpool._native.tasks cimport Reply, Task

from collections import deque

cdef enum:  # why a worker gets no task
    RETIRED = 1
    RESTING = 2


@cython.final
cdef class Scheduler:
    """The tasks of one epoch, from `add` to `pop`.

    At most `workers * depth` tasks are undelivered. Unbalanced, they go round the workers in turn, as in torch.
    Balanced, each goes to the least busy worker, and `widen_window` widens that so that finished batches can gather
    behind a slow one, for as long as they cost less than `budget` together.
    """

    def __cinit__(self, int workers, int depth, *, bint balanced, bint in_order, int64_t budget=0, int turn=0):
        if not 0 <= turn < workers:
            raise ValueError("the turn is no worker's")
        self.workers, self.depth, self.turn = workers, depth, turn
        self.balanced, self.in_order, self.budget = balanced, in_order, budget
        self.base = self.window = <int64_t>workers * depth
        self.queues = [deque() for _ in range(workers)]  # sent and not yet answered
        self.line = deque()  # in order of delivery
        self.loads, self.is_off = <int *>calloc(workers, sizeof(int)), <char *>calloc(workers, 1)
        if self.loads == NULL or self.is_off == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.loads)
        free(self.is_off)

    cpdef int pick(self) noexcept:
        """The worker that should get one more task, or -1."""
        cdef int step, worker, best = -1
        if self.undelivered >= self.base and (self.undelivered >= self.window or self.gathered >= self.budget):
            return -1
        for step in range(self.workers):
            worker = (self.turn + step) % self.workers
            if self.is_off[worker]:
                continue
            if not self.balanced or not self.loads[worker]:
                return worker
            if best < 0 or self.loads[worker] < self.loads[best]:
                best = worker
        return best if best >= 0 and (self.retired or self.loads[best] < self.depth) else -1

    cpdef add(self, Task task, int worker):
        if not 0 <= worker < self.workers:
            raise IndexError(worker)
        task.worker = worker
        self.queues[worker].append(task)
        self.loads[worker] += 1
        self.turn = (worker + 1) % self.workers
        self.undelivered += 1
        if self.in_order:
            self.line.append(task)

    cpdef finish(self, Reply reply):
        queue = self.queues[reply.worker] if 0 <= reply.worker < self.workers else None
        if not queue or (<Task>queue[0]).number != reply.number:
            raise RuntimeError(
                f"DataLoader worker {reply.worker} answered for batch {reply.number}, which it wasn't given"
            )
        cdef Task task = queue.popleft()
        task.reply = reply
        self.loads[reply.worker] -= 1
        self.gathered += reply.cost
        if not self.in_order:
            self.line.append(task)

    cpdef Task pop(self):
        """The next task to deliver, if it is finished."""
        if not self.line or (<Task>self.line[0]).reply is None:
            return None
        cdef Task task = self.line.popleft()
        self.gathered -= task.reply.cost
        self.undelivered -= 1
        return task

    def rest(self, int worker):
        """It gets no task until one of its own has been put back."""
        if 0 <= worker < self.workers:
            self.is_off[worker] |= RESTING

    def put_back(self, list tasks):
        """Undoes the `pop` of each."""
        cdef Task task
        for task in reversed(tasks):
            self.is_off[task.worker] &= RETIRED
            self.line.appendleft(task)
            self.gathered += task.reply.cost
            self.undelivered += 1

    def following(self):
        """The reply that `pop` will give next, if it has come."""
        return (<Task>self.line[0]).reply if self.line else None

    cpdef set_depth(self, int depth):
        cdef int64_t change = <int64_t>self.workers * (depth - self.depth)
        self.depth, self.base, self.window = depth, self.base + change, self.window + change

    cpdef widen_window(self):
        """Called when the loop has to wait: makes room for a task for each worker that has none."""
        cdef int worker
        if self.gathered < self.budget and self.undelivered >= self.window:
            for worker in range(self.workers):
                self.window += not self.loads[worker]

    cpdef retire(self, int worker):
        if 0 <= worker < self.workers:
            self.is_off[worker], self.retired = RETIRED, True

    def unfinished(self):
        """All that have been added and not popped."""
        sent = [task for queue in self.queues for task in queue]
        return list(self.line) if self.in_order else [*self.line, *sent]

    def drop_finished(self):
        """Forgets the tasks that are undelivered, and returns the replies that they have."""
        line, self.line = self.line, deque()
        return [task.reply for task in line if task.reply is not None]

    def awaited(self):
        """The worker that holds the oldest unfinished task."""
        return min([(queue[0].number, w) for w, queue in enumerate(self.queues) if queue], default=(0, None))[1]
