"""The batches from split bundles that have reached the training process, but not yet its loop."""

import asyncio
import weakref
from typing import Any

from loaderpool._protocol import Message, Reply

from ._bundles import MOST_WAITING

_FEW = 3  # batches that may wait, whatever their size. The pipeline keeps the reply that it delivered last
_CHECK_EVERY = 0.01  # seconds
_FIELDS = "worker", "outcome", "generation", "number", "samples", "cost", "busy_ns", "fetch_ns", "load_ns", "notes"


class Counted(Reply):
    """Stands in for a batch's reply, which can't be referred to weakly. The batch itself may be kept by the user."""

    def __init__(self, answer: Message) -> None:
        self.answer: Message | None = answer
        self.size = answer.size
        self._reply: Reply | None = None

    def stand_in_for(self, reply: Reply) -> Reply:
        for name in _FIELDS:
            setattr(self, name, getattr(reply, name))
        self._reply, self.answer = reply, None
        return self

    def open(self) -> Any:
        if self._reply is not None:
            self.value, self._reply = self._reply.open(), None
        return self.value

    def fail(self, error: Any) -> None:
        self._reply, self.size = None, 0
        super().fail(error)


class Backlog:
    """One worker's. A batch counts until the pipeline lets go of its reply.

    That is looked for, since a callback would run Python code in `hand_over`, and there swallow a Ctrl-C.
    """

    def __init__(self) -> None:
        self._replies: list[weakref.ref[Counted]] = []
        self.is_awaited = False  # the loop waits for this worker all the same, as a preview may

    def add(self, answer: Message) -> Counted:
        self._replies.append(weakref.ref(counted := Counted(answer)))
        return counted

    def _is_full(self) -> bool:
        self._replies = [ref for ref in self._replies if ref() is not None]
        sizes = [reply.size for ref in self._replies if (reply := ref()) is not None]
        return len(sizes) >= _FEW and sum(sizes) >= MOST_WAITING

    async def room(self) -> None:
        self.is_awaited = False
        while self._is_full() and not self.is_awaited:
            await asyncio.sleep(_CHECK_EVERY)
