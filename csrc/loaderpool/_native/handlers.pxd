cdef int note_usual_handlers() except -1
