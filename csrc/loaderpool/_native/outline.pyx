"""The structure of an ordinary batch, without pickle: lists, tuples and dicts of leaves, numbers and short text.

Each value is a tag and a word. Text is followed by its bytes, and a container by its parts.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from loaderpool._native.leaves cimport knows_tensors
from loaderpool._native.spans cimport Reader, Writer

cdef enum:
    LEAF, INT, FLOAT, BOOL, NONE, TEXT, LIST, TUPLE, DICT  # a pickle starts with 128
    MAX_DEPTH = 16
    LONG_TEXT = 256  # pickle sends a repeated string only once


cdef int put(bytearray out, char tag, int64_t word) except -1:
    cdef Py_ssize_t at = len(out)
    PyByteArray_Resize(out, at + 9)
    PyByteArray_AS_STRING(out)[at] = tag
    memcpy(PyByteArray_AS_STRING(out) + at + 1, &word, 8)
    return 1


cdef bint write(value, Writer writer, bytearray out, set seen, int depth) except -1:
    cdef int overflow = 0
    cdef int64_t word
    cdef double real
    kind = type(value)
    if kind is list or kind is tuple or kind is dict:
        # Only pickle keeps a container that occurs twice one object.
        address = <uintptr_t><void *>value
        if depth > MAX_DEPTH or address in seen:
            return False
        seen.add(address)
        put(out, LIST if kind is list else TUPLE if kind is tuple else DICT, len(value))
        if kind is dict:
            for key, part in (<dict>value).items():
                if not (write(key, writer, out, seen, depth + 1) and write(part, writer, out, seen, depth + 1)):
                    return False
            return True
        for part in value:
            if not write(part, writer, out, seen, depth + 1):
                return False
        return True
    if kind is int:
        word = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put(out, INT, word)
    if kind is float:
        real = value
        memcpy(&word, &real, 8)
        return put(out, FLOAT, word)
    if kind is bool or value is None:
        return put(out, BOOL if kind is bool else NONE, value is True)
    if kind is str and len(<str>value) < LONG_TEXT:
        text = (<str>value).encode("utf-8", "surrogatepass")
        put(out, TEXT, len(text))
        out += text
        return True
    row = writer.name(value)
    return type(row) is int and put(out, LEAF, row)


cpdef Writer outline(value):
    """None if it takes pickle."""
    cdef Writer writer = Writer.__new__(Writer)
    cdef bytearray out = bytearray()
    if not write(value, writer, out, set(), 0):
        return None
    writer.structure = bytes(out)
    return writer


cdef read(Reader reader, Py_ssize_t *at, int depth):
    cdef const char *text = reader.structure
    cdef Py_ssize_t left = len(reader.structure) - at[0] - 9
    cdef int64_t word
    cdef double real
    if left < 0 or depth > MAX_DEPTH + 1:
        raise ValueError("the message's structure is damaged")
    cdef char tag = text[at[0]]
    memcpy(&word, text + at[0] + 1, 8)
    at[0] += 9
    if tag == LEAF:
        return reader.leaf(word)
    if tag == INT:
        return word
    if tag == FLOAT:
        memcpy(&real, &word, 8)
        return real
    if tag == BOOL or tag == NONE:
        return word != 0 if tag == BOOL else None
    if not (TEXT <= tag <= DICT and 0 <= word <= left):
        raise ValueError("the message's structure is damaged")
    if tag == TEXT:
        at[0] += word
        return PyUnicode_DecodeUTF8(text + at[0] - word, word, "surrogatepass")
    if tag != DICT:
        parts = [read(reader, at, depth + 1) for _ in range(word)]
        return parts if tag == LIST else tuple(parts)
    fields = {}
    for _ in range(word):
        key = read(reader, at, depth + 1)
        fields[key] = read(reader, at, depth + 1)
    return fields


cpdef bint is_outline(Reader reader) except -1:
    """And whether any tensors in it can be built yet."""
    return len(reader.structure) and reader.structure[0] <= DICT and (knows_tensors() or not reader.trailer.has_tensors)


cpdef fill_in(Reader reader):
    cdef Py_ssize_t at = 0
    return read(reader, &at, 0)
