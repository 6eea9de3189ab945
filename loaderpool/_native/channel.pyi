from collections.abc import Hashable

from loaderpool._native.descriptor import Descriptor
from loaderpool._native.messages import Message

class FrameError(RuntimeError): ...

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
    def send(self, message: Message) -> None:
        """Sending to a peer that has gone is no error."""
    def flush(self) -> None: ...
    def receive(self, drain: bool = False, seconds: float = ...) -> list[Message]:
        """The whole messages that have come. A blocking channel returns none only at its end, or after `seconds`."""
    def hang_up(self) -> None: ...
    def close(self) -> None: ...

def wait(watched: tuple[Channel | Descriptor, ...], seconds: float) -> list[Hashable]:
    """Those that can be read, or can take some of their backlog. A signal ends the wait early.

    One that is closed, before the wait or during it, is never among them.
    """
