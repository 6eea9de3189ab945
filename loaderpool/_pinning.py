"""The pinning stage: a thread that receives the replies, and copies each batch to page-locked memory.

The thread only reads. Samplers and sends stay on the loop's thread, so pinning changes no random draw.
"""

import contextlib
import os
import resource
import threading
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from loaderpool import _shutdown, _tree
from loaderpool._errors import add_note, explain_limit
from loaderpool._native.leaves import copy_to_region, is_leaf
from loaderpool._native.locked import LockedPool
from loaderpool._native.process import hold_interrupt, release_interrupt
from loaderpool._pool import Event, Pool
from loaderpool._protocol import BATCH, FAILED
from loaderpool._reply import Reply
from loaderpool._slabs import Store

_UNUSED_AGE = 64  # batches after which a free locked buffer is unmapped
_STOP_WAIT = 0.1
_FORK_WAIT = 10.0


class Pinner(Protocol):
    def enter_thread(self) -> None: ...
    def start_batch(self) -> None: ...
    def pin(self, value: Any) -> Any:
        """A page-locked copy, or NotImplemented."""


class LockedPinner:
    """Pins into our own pool of mlocked buffers."""

    def __init__(self) -> None:
        self._pool = LockedPool()
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LockedPinner, ()

    def enter_thread(self) -> None:
        pass

    def start_batch(self) -> None:
        self._pool.tick(_UNUSED_AGE)

    def pin(self, value: Any) -> Any:
        if not is_leaf(value):
            return NotImplemented
        copy = copy_to_region(value, self._pool.take)
        if self._pool.lock_errno and not self._warned:
            self._warned = True
            warnings.warn(
                f"pin_memory: mlock failed ({os.strerror(self._pool.lock_errno)}), so some batches are in ordinary "
                f"memory. `ulimit -l` (RLIMIT_MEMLOCK) is {resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]} bytes; "
                "raise it, or start the container with `--ulimit memlock=-1`.",
                stacklevel=1,
            )
        return copy

    def close(self) -> None:
        self._pool.close()
        self._pool = LockedPool()


class _Stopped(BaseException):
    pass


class PinStage:
    """Stands between a pool and an epoch, with the pool's `wait` and `collect`."""

    def __init__(self, pool: Pool, pinner: Pinner, store: Store, feeder: int | None) -> None:
        self._pool = pool
        self._pinner = pinner
        self._store = store
        self._feeder = feeder
        self._stopped = False
        self._reading = threading.RLock()  # once `stop` has held it, the thread leaves the pool alone
        self.working = threading.RLock()  # held while the thread may hold locks of other libraries
        self.pinning = False
        self._events: deque[Event | BaseException] = deque()
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = threading.Thread(target=self._run, name="loaderpool-pin", daemon=True)
        pool.stop_reader = self.stop
        _shutdown.close_at_exit(pool)
        _running.add(self)
        self._thread.start()

    def wait(self, seconds: float) -> list[Any]:
        if seconds and not self._events:
            with contextlib.suppress(Empty):
                self._signals.get(timeout=seconds)
        return []

    def collect(self, ready: list[Any]) -> list[Event]:
        events = []
        while self._events:
            event = self._events.popleft()
            if isinstance(event, BaseException):
                raise event
            events.append(event)
        return events

    def stop(self) -> None:
        with self._reading:
            self._stopped = True
        self._pool.wake()
        self._signals.put(None)
        # Let go of it here, where Ctrl-C is held back: a Thread's death runs a weak callback.
        thread, self._thread = self._thread, None
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_STOP_WAIT)
        self._events.clear()

    def _run(self) -> None:
        try:
            with self.working:
                self._pinner.enter_thread()
            while not self._stopped:
                self._relay(self._pool.wait(1.0))
        except BaseException as error:
            self._publish(error)
        finally:
            _running.discard(self)

    def _relay(self, ready: list[Any]) -> None:
        with self.working, self._reading:
            events = [] if self._stopped else self._pool.collect(ready)
        for event in events:
            if isinstance(event, Reply) and event.kind == BATCH and event.worker != self._feeder:
                with self.working:
                    self._pin(event)
            self._publish(event)

    def _publish(self, event: Event | BaseException) -> None:
        if not self._stopped:
            self._events.append(event)
            if self._signals.empty():
                self._signals.put(None)

    def _pin(self, reply: Reply) -> None:
        self.pinning = True
        try:
            self._pinner.start_batch()
            reply.value = _tree.transform(reply.take(self._store.may_lend()), self._pin_part, (Mapping, Sequence))
        except Exception as error:
            add_note(error, f"Caught {type(error).__name__} in the thread that pins batches.")
            explain_limit(error)
            reply.kind, reply.value = FAILED, error
        finally:
            self.pinning = False

    def _pin_part(self, value: Any) -> Any:
        if self._stopped:
            raise _Stopped
        return self._pinner.pin(value)


_running: set[PinStage] = set()
_paused = threading.local()


def _pause_for_fork() -> None:
    # An allocator's lock that is held across a fork stays locked in the child.
    _paused.stages = []
    for stage in list(_running):
        if not stage._stopped and stage.working.acquire(timeout=_FORK_WAIT):
            _paused.stages.append(stage)


def _resume_after_fork() -> None:
    stages, _paused.stages = getattr(_paused, "stages", []), []
    for stage in stages:
        stage.working.release()


os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_running.clear)
# Registered later, so these run around the hooks above, in which a Ctrl-C would be lost.
os.register_at_fork(before=hold_interrupt, after_in_parent=release_interrupt)
