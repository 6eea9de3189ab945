from loaderpool._native.indices import Indices

def derive(key: int, *words: int) -> int:
    """A 64-bit key made from a key and any number of 64-bit words."""

class Permutation:
    """A keyed permutation of range(size), in constant memory."""

    def __init__(self, key: int, size: int) -> None: ...
    def at(self, place: int) -> int: ...
    def between(self, start: int, stop: int) -> Indices: ...
