"""What is done to each batch before the loop gets it: on a thread that receives the workers' replies, or in `next()`.

The thread only reads. Samplers and sends stay on the loop's thread, so a stage changes no random draw.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from loaderpool._errors import add_note, explain_limit
from loaderpool._native.mailbox import Mailbox
from loaderpool._native.process import with_signals_held
from loaderpool._objects import tree
from loaderpool._pools import Inbox, before_exit
from loaderpool._protocol import Outcome, Reply, discard

from .transfer import Transfer

_STOP_WAIT = 0.1
_LONG_WAIT = 10.0  # for a stage to get out of a library, before a fork or the exit


class Stage(ABC):
    work = "pins batches"  # as in "the thread that ..."
    splits_aliases = False  # an object that is twice in a batch is converted once for each place

    def enter_thread(self) -> None:  # noqa: B027
        pass

    def process(self, batch: Any) -> Any:
        return tree.transform(batch, self.convert, (Mapping, Sequence), self.splits_aliases)

    @abstractmethod
    def convert(self, part: Any) -> Any:
        """What takes the place of one part of a batch, or NotImplemented."""


class StagesInNext:
    """Without workers, the stages run on the batch that has just been made, and no batch is made ahead.

    Making one early could refill a buffer that an earlier one holds where we can't see it, and would run the user's
    code in the modes of the wrong `next()`, such as torch's inference_mode.
    """

    def __init__(self, stages: list[Stage], transfer: Transfer | None) -> None:
        self._stages, self._transfer = stages, transfer

    def deliver(self, due: Reply, following: Reply | None) -> Any:
        try:
            for stage in self._stages:
                due.value = stage.process(due.open())
        except Exception as error:
            explain_limit(error)
            raise
        return due.value if self._transfer is None else self._transfer.deliver(due, following)


class StageThread:
    """Reads `inbox`, and fills `outbox`. The replies of workers from `makers` on aren't batches for the loop."""

    def __init__(self, inbox: Inbox, stages: list[Stage], makers: int) -> None:
        self.outbox = Mailbox()
        self._inbox: Inbox | None = inbox
        self._stages = stages
        self._makers = makers
        self._reading = threading.RLock()  # once `stop` has held it, the thread leaves the inbox alone
        self._working = threading.RLock()  # held while the thread may hold locks of other libraries
        self.busy_with: Stage | None = None
        self._thread: threading.Thread | None = threading.Thread(target=self._run, name="loaderpool-pin", daemon=True)
        before_exit(_stop_all, priority=101)  # before the pools end
        self._thread.start()

    def stop(self) -> None:
        with_signals_held(self._stop)

    def _stop(self) -> None:
        with self._reading:
            inbox, self._inbox = self._inbox, None
        if inbox is not None:
            inbox.wake()
        self.outbox.wake()
        # Let go of it here, where signals are held back: a Thread's death runs a weak callback.
        thread, self._thread = self._thread, None
        if thread is not None and thread is not threading.current_thread():
            thread.join(_STOP_WAIT)
        self.outbox.collect([])

    def _run(self) -> None:
        _running[self] = threading.current_thread()
        try:
            with self._working:
                for stage in self._stages:
                    stage.enter_thread()
            while inbox := self._inbox:
                self._relay(inbox, inbox.wait(1.0))
        except BaseException as error:
            broken = Reply(0, Outcome.BROKEN)
            broken.value = error
            self.outbox.put(broken)
        finally:
            _running.pop(self, None)

    def _relay(self, inbox: Inbox, ready: list[Any]) -> None:
        with self._working, self._reading:
            replies = inbox.collect(ready) if self._inbox else []
        for reply in replies:
            with self._working:
                if self._inbox and reply.outcome == Outcome.BATCH and reply.worker < self._makers:
                    self._process(reply)
                if self._inbox:
                    self.outbox.put(reply)
                else:
                    discard(reply)

    def _process(self, reply: Reply) -> None:
        try:
            for stage in self._stages:
                self.busy_with = stage
                reply.value = stage.process(reply.open())
        except Exception as error:
            add_note(error, f"Caught {type(error).__name__} in the thread that {stage.work}.")
            explain_limit(error)
            reply.fail(error)
        finally:
            self.busy_with = None


_running: dict[StageThread, threading.Thread] = {}
_paused = threading.local()


def _stop_all() -> None:
    for stages, thread in list(_running.items()):
        stages.stop()
        thread.join(_LONG_WAIT)  # a thread that is inside torch when the interpreter ends aborts the process


def pause_stages() -> None:
    # An allocator's lock that is held across a fork stays locked in the child.
    _paused.stages = [each for each in list(_running) if each._inbox and each._working.acquire(timeout=_LONG_WAIT)]


def resume_stages() -> None:
    paused, _paused.stages = getattr(_paused, "stages", []), []
    for stages in paused:
        stages._working.release()


def forget_stages() -> None:
    _inherited.extend(_running)  # kept, since freeing a pinned batch would call CUDA
    _running.clear()


_inherited: list[StageThread] = []
