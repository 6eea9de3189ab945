from loaderpool._native.spans cimport Reader, Writer

cpdef Writer outline(value)
cpdef bint is_outline(Reader reader) except -1
cpdef fill_in(Reader reader)
