from collections.abc import Callable, Sequence
from typing import Any, final

from loaderpool._native.leaves import Deferred

LONGEST_SIDE: int  # beyond it, Pillow rounds a size

def use_vectors(wanted: bool) -> bool:
    """Chooses between AVX2 and plain C, which give the same bits. Returns whether AVX2 is now in use."""

@final
class Pixels:
    """A view of bytes as rows by columns, or rows by columns by colours. It lies at `left` and `top` in its image."""

    def __init__(self, array: Any, left: int = 0, top: int = 0) -> None: ...

@final
class JpegLibrary:
    """The libjpeg-turbo that the loaded extension at `path` is linked to. False if there is none that we can use."""

    def __init__(self, path: bytes) -> None: ...
    def __bool__(self) -> bool: ...
    def decode(self, file: bytes, size: Sequence[int], left: int, top: int, width: int, height: int) -> Pixels | None:
        """At least that part of the image, or None if anything about the file is unusual."""

@final
class Picture:
    """`source` is asked once, by left, top, width and height, for the part that is needed. For one thread only."""

    def __init__(
        self, source: Pixels | Callable[[int, int, int, int], Pixels], width: int, height: int, channels: int
    ) -> None: ...
    @property
    def size(self) -> tuple[int, int]: ...
    @property
    def channels(self) -> int: ...
    @property
    def padded(self) -> bool: ...
    @property
    def changed(self) -> bool: ...
    def crop(self, left: int, top: int, width: int, height: int) -> None: ...
    def flip(self, vertically: bool) -> None: ...
    def pad(self, left: int, top: int, right: int, bottom: int, mode: str, fill: bytes) -> None:
        """`mode` is one of NumPy's: constant, edge, reflect or symmetric."""

    def resize(self, width: int, height: int, filter: int, down_first: bool) -> None: ...
    def write(self, target: Any, table: Any = None) -> None:
        """Into channels by rows by columns, with any strides. `table` has the values of 256 bytes for each channel."""

    def defer(self, table: Any, strides: Sequence[int], model: Any, make: Callable[[Picture], Any]) -> Deferred:
        """Does all that can fail, and leaves the writing until the batch has a row for it. Change nothing later."""
