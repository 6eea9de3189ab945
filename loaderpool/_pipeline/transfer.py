"""The last stage, which moves each batch to a device, if it can while the loop works on the one before.

It runs on the loop's thread, inside `next()`: only there is it known which batch comes next and on which stream it will
be used. Starting a copy takes little time, and an error belongs to no other thread.
"""

from abc import ABC, abstractmethod
from typing import Any

from loaderpool._errors import add_note, ignoring
from loaderpool._protocol import Outcome, Reply


class Sent(ABC):
    """A batch whose copy has been started."""

    @abstractmethod
    def receive(self) -> Any:
        """The batch, safe for the caller to use from now on."""


class Transfer(ABC):
    sends_ahead = False
    seconds_waited = 0.0  # for copies, by the loop or by its work on the device
    seconds_ahead = 0.0  # that `next()` spent waiting for the loop's own work, which is no fault of loading

    @abstractmethod
    def send(self, batch: Any) -> Sent:
        """With `sends_ahead` this may be a step early, and then mustn't run the user's code or change the batch."""

    def deliver(self, due: Reply, following: Reply | None) -> Any:
        """The due batch. The following one is started, so never more than these two are on their way."""
        try:
            batch = self._start(due).receive()
        except Exception as error:
            add_note(error, f"Caught {type(error).__name__} while moving the batch to its device.")
            raise
        if self.sends_ahead and following is not None and following.outcome == Outcome.BATCH:
            with ignoring(Exception):  # it is tried again, and raises, when it is due
                self._start(following)
        return batch

    def _start(self, reply: Reply) -> Sent:
        if not isinstance(value := reply.open(), Sent):
            value = reply.value = self.send(value)
        return value
