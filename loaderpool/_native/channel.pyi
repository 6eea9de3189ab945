from collections.abc import Hashable

from loaderpool._native.descriptor import Descriptor

class FrameError(RuntimeError): ...

class Frame:
    @property
    def kind(self) -> int: ...
    @property
    def words(self) -> tuple[int, ...]: ...
    @property
    def body(self) -> bytes: ...
    @property
    def notes(self) -> bytes: ...
    @property
    def descriptor(self) -> Descriptor | None: ...

class Channel:
    def __init__(self, socket: Descriptor, blocking: bool) -> None: ...
    @property
    def socket(self) -> Descriptor: ...
    @property
    def ended(self) -> bool:
        """Whether the peer has closed its end and all that it sent has been read."""
    @property
    def backlog(self) -> bool:
        """Whether a non-blocking channel has output left for `flush`."""
    def send(
        self,
        kind: int,
        words: tuple[int, ...],
        body: bytes = b"",
        notes: bytes = b"",
        descriptor: Descriptor | None = None,
    ) -> None:
        """Sending to a peer that has gone is no error."""
    def flush(self) -> None: ...
    def receive(self, drain: bool = False, seconds: float = ...) -> list[Frame]:
        """The whole frames that have come. A blocking channel returns none only at its end, or after `seconds`."""
    def hang_up(self) -> None: ...
    def close(self) -> None: ...

def wait(watched: tuple[Channel | Descriptor, ...], seconds: float) -> list[Hashable]:
    """Those that can be read, or can take some of their backlog. A signal ends the wait early.

    One that is closed, before the wait or during it, is never among them.
    """
