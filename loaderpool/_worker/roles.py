"""The fetcher for each role."""

from loaderpool._batch import Reserve
from loaderpool._native.board import Board
from loaderpool._protocol import Role, WorkerSpec

from .feed import Feeder, Transformer
from .fetcher import Fetcher
from .indexed import IndexedFetcher
from .stream import StreamFetcher

_FETCHERS: dict[Role, type[Fetcher]] = {
    Role.INDEXED: IndexedFetcher,
    Role.STREAM: StreamFetcher,
    Role.FEEDER: Feeder,
    Role.TRANSFORM: Transformer,
}


def make_fetcher(spec: WorkerSpec, board: Board, reserve: Reserve) -> Fetcher:
    return _FETCHERS[spec.role](spec, board, reserve)
