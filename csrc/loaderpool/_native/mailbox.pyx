"""An inbox that is filled from within this process."""

from queue import Empty, SimpleQueue


cdef class Mailbox:
    """Any thread may put and wake."""

    cdef list replies  # holding the GIL is all the locking that it needs
    cdef object signals

    def __cinit__(self):
        self.replies, self.signals = [], SimpleQueue()

    def put(self, reply):
        self.replies.append(reply)
        self.wake()

    def add(self, reply):
        """For the thread that reads it, which needs no waking."""
        self.replies.append(reply)

    def wait(self, double seconds):
        if seconds and not self.replies:
            try:
                self.signals.get(timeout=seconds)
            except Empty:
                pass
        return []

    def collect(self, ready):
        cdef list replies = []
        replies, self.replies = self.replies, replies
        return replies

    cpdef wake(self):
        if self.signals.empty():
            self.signals.put(None)
