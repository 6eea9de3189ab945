from typing import final

from loaderpool._native.tasks import Reply

@final
class Totals:
    batches: int
    samples: int
    waited: float
    first_wait: float
    sampling: float
    def __init__(self, workers: int) -> None: ...
    @property
    def busy_ns(self) -> list[int]: ...
    @property
    def fetch_ns(self) -> int: ...
    @property
    def load_ns(self) -> int: ...
    def elapsed(self) -> float: ...
    def add_time(self, reply: Reply) -> None: ...
