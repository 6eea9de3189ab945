"""The batches from split bundles that have reached the training process, but not yet its loop."""

import asyncio
import weakref

from loaderpool._protocol import Message, Outcome, Reply

from ._bundles import MOST_WAITING

_FEW = 3  # batches that may wait, whatever their size. The pipeline keeps the reply that it delivered last
_CHECK_EVERY = 0.01  # seconds


class Counted:
    """A batch's answer, until the pool has made a reply of it."""

    def __init__(self, answer: Message) -> None:
        self.answer: Message | None = answer
        self.size = answer.size
        self._reply: weakref.ref[Reply] | None = None

    def follow(self, reply: Reply) -> Reply:
        self._reply, self.answer = weakref.ref(reply), None
        return reply

    @property
    def waits(self) -> bool:
        """The batch itself says nothing, since the user may keep it."""
        return self._reply is None or ((reply := self._reply()) is not None and reply.outcome == Outcome.BATCH)


class Backlog:
    """One worker's. A batch counts until the pipeline lets go of its reply.

    That is looked for, since a callback would run Python code in `hand_over`, and there swallow a Ctrl-C.
    """

    def __init__(self) -> None:
        self._batches: list[Counted] = []
        self.is_awaited = False  # the loop waits for this worker all the same, as a preview may

    def add(self, answer: Message) -> Counted:
        self._batches.append(counted := Counted(answer))
        return counted

    def _is_full(self) -> bool:
        self._batches = [each for each in self._batches if each.waits]
        return len(self._batches) >= _FEW and sum(each.size for each in self._batches) >= MOST_WAITING

    async def room(self) -> None:
        self.is_awaited = False
        while self._is_full() and not self.is_awaited:
            await asyncio.sleep(_CHECK_EVERY)
