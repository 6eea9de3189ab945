"""The path of every batch that is made on the training loop's own thread."""

from loaderpool._native.mailbox cimport Mailbox
from loaderpool._native.tasks cimport BATCH, Reply, Task


cdef class Runner:
    cdef public list _fetchers, _loading
    cdef public Mailbox _mailbox
    cdef public object _surround, _scope, _import_watch

    cpdef _run(self, fetcher, action, tuple arguments):
        scope, watch = self._scope, self._import_watch
        source, on_import = scope.source, watch and watch.on_this_thread
        self._loading.append(None)
        try:
            scope.source = fetcher.rng
            if watch is not None:
                watch.on_this_thread = fetcher.seed_framework
            if self._surround is None:
                return action(*arguments)
            with self._surround():
                return action(*arguments)
        finally:
            scope.source = source
            if watch is not None:
                watch.on_this_thread = on_import
            self._loading.pop()

    def submit(self, int worker, Task task not None):
        cdef Reply reply = Reply.__new__(Reply)
        reply.worker, reply.outcome, reply.number = worker, BATCH, task.number
        fetcher = self._fetchers[worker]
        indices = task.indices.open() if isinstance(task.indices, Reply) else task.indices
        try:
            batch = fetcher.load_by_shortcut(task, indices)
            reply.value = self._run(fetcher, fetcher.load, (task, indices)) if batch is None else batch
            reply.samples = fetcher.samples
        except Exception as error:
            self._on_error(fetcher, reply, error)
        reply.notes, fetcher.notes = fetcher.notes, None
        self._mailbox.replies.append(reply)  # nobody waits: this is the thread that reads it
