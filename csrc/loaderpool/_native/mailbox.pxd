cdef class Mailbox:
    # Holding the GIL is all the locking that the list needs.
    cdef list replies
    cdef object signals
    cpdef wake(self)
