"""`Feed`: a stream that one process reads and all workers transform."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from loaderpool._info import get_worker_info

T_co = TypeVar("T_co", covariant=True)


class Feed(Generic[T_co]):
    """A dataset for a stream that can't be split, such as a queue, a cursor or one big file.

    Once an epoch, one feeder process calls `source()` and reads the iterable that it returns. All
    workers apply `transform` to the items, and the batches keep the stream's order.
    """

    __module__ = "loaderpool"

    def __init__(self, source: Callable[[], Iterable[Any]], transform: Callable[[Any], T_co]) -> None:
        if not callable(source):
            raise TypeError(f"source should be a function that returns an iterable, but got a {type(source).__name__}")
        if not callable(transform):
            raise TypeError(f"transform should be a function, but got a {type(transform).__name__}")
        self.source = source
        self.transform = transform

    def __iter__(self) -> Iterator[T_co]:
        info = get_worker_info()
        if info is not None and info.num_workers > 1:
            raise RuntimeError(
                "Every worker would read the whole of this Feed. Give it to the loader itself, not inside another "
                "dataset."
            )
        return map(self.transform, self.source())
