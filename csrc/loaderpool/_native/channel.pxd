from posix.uio cimport iovec

from loaderpool._native.descriptor cimport Descriptor
from loaderpool._native.messages cimport Message

cdef class Channel:
    cdef readonly Descriptor socket
    cdef readonly bint ended  # the peer has closed its end, and all that it sent has been read
    cdef bint blocking
    cdef char *inbox
    cdef size_t capacity, start, stop
    cdef object arrived  # descriptors whose messages aren't whole yet
    cdef object outbox  # [bytes, how many were sent, descriptor]
    cpdef send(self, Message message)
    cpdef flush(self)
    cpdef list receive(self, bint drain=*, double seconds=*)
    cdef ssize_t write(self, iovec *parts, int count, Descriptor descriptor) except -1
    cdef bint await_input(self, double seconds) except -1
    cdef ssize_t read(self) except -1
    cdef int make_room(self) except -1
    cdef int parse(self, list messages) except -1
