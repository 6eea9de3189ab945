"""Running a fetcher on the training loop's own thread. No signal handler can keep this from undoing what it sets."""

cimport cython

from loaderpool._native.tasks cimport BATCH, Reply, Task


@cython.final
cdef class InlineRunner:
    """`scope` and `loading` are those of `generators`. `import_watch` is None once the framework has been imported.

    `surround`, unless it is None, makes a context for each call of the user's code.
    """

    cdef object scope, import_watch, surround
    cdef list loading

    def __cinit__(self, scope, list loading not None, import_watch, surround):
        self.scope, self.loading, self.import_watch, self.surround = scope, loading, import_watch, surround

    def make(self, int worker, Task task not None, fetcher):
        cdef Reply reply = Reply.__new__(Reply)
        reply.worker, reply.outcome, reply.number = worker, BATCH, task.number
        indices = task.indices.open() if isinstance(task.indices, Reply) else task.indices
        cdef dict scope = self.scope.__dict__
        outer = scope.get("fetcher")
        try:
            scope["fetcher"] = fetcher
            batch = fetcher.load_by_shortcut(task, indices)
            reply.value = self.call(fetcher, fetcher.load, (task, indices)) if batch is None else batch
        finally:
            scope["fetcher"] = outer
        reply.samples = fetcher.samples
        return reply

    cpdef call(self, fetcher, action, tuple arguments):
        """Meanwhile the fetcher answers `rng()`, and seeds a framework that is imported."""
        cdef dict scope = self.scope.__dict__  # this thread's, which each attribute would look up again
        watch = self.import_watch
        source, on_import = scope.get("source"), watch and watch.on_this_thread
        self.loading.append(None)
        try:
            scope["source"] = fetcher.rng
            if watch is not None:
                watch.on_this_thread = fetcher.seed_framework
            if self.surround is None:
                return action(*arguments)
            with self.surround():
                return action(*arguments)
        finally:
            scope["source"] = source
            if watch is not None:
                watch.on_this_thread = on_import
            self.loading.pop()
